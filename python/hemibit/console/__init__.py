"""What the commands and the benchmark suites share: their options, their printing and their output files."""
