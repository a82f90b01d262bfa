"""`make bench`: measure the time and memory of every feature and its peer. It needs Linux."""
