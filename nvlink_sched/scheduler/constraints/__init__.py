"""What limits a request's hosts or devices, besides its flavor's resources."""
