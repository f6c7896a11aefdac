"""Who may use which page of the KV cache."""


class Pages:
    def __init__(self, count: int, size: int) -> None:
        self.size = size
        self.free = list(reversed(range(count)))

    def grow(self, table: list[int], length: int) -> bool:
        """Extend `table` to hold `length` positions, or leave it as it is and return False."""
        missing = -(-length // self.size) - len(table)
        if missing > len(self.free):
            return False
        table.extend(self.free.pop() for _ in range(missing))
        return True

    def release(self, table: list[int]) -> None:
        self.free.extend(reversed(table))
        table.clear()
