"""What ``flavor publish`` should change: pure functions of a catalog and a snapshot."""
