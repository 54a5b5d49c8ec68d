"""What an operator uses: monitoring, draining, and the files in deploy/."""
