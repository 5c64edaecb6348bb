# The manual. It is a package only so that tests/docs can read it.

exports_files(["tutorial.md"])
