"""The suites of `hemibit bench`. `driver` runs them, and each is the file that has its name."""
