"""What acts inside a container before its program does, in C. One file is both parts."""
