"""The release. The package's metadata takes it from here, so a checkout that is not installed knows it too."""

VERSION = "0.1.0"
