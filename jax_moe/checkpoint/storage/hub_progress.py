"""One progress bar for a download from the hub, whose client would show three."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm

_BYTES_ON_DISK = "huggingface_hub.snapshot_download"  # The client's name for the bar that we keep.


class DownloadBar(tqdm):
    """Shows the bytes that have reached the disk. A download that takes under a second shows nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        if options.get("name") != _BYTES_ON_DISK:
            options["disable"] = True
        super().__init__(*args, **options | {"desc": "Downloading", "delay": 1, "bar_format": None})

    def set_description(self, desc: str | None = None, refresh: bool | None = True) -> None:
        """Close the bar. The client only gives it a new label when the download ends, and would leave it open."""
        self.close()

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        # The client redraws the bar for each file that it begins, which tqdm's own delay does not hold back.
        return self.format_dict["elapsed"] >= self.delay and super().display(msg, pos)
