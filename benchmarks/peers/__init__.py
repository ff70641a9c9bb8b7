"""What Stagestorm is compared with. Each module runs as a process of its own."""
