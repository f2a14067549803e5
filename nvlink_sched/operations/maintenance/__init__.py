"""Cordon, drain, defrag and convert. A ``_plan`` module calls no API."""
