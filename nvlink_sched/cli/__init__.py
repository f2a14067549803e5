"""The admin tool: one module a noun, which parses, calls and prints."""
