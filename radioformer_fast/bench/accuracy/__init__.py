"""Accuracy studies on real data. The scripts in benchmarks/ are their entry points."""
