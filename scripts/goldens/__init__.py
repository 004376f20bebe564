"""The parts of record_goldens.py."""
