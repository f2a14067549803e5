"""Options, output and base classes that several commands share."""
