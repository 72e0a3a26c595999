"""Writers of a survey's output files and text report."""
