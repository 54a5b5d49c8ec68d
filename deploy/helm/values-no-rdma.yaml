# TCP is then the first choice, and so raises no alert.
settings:
  transports: [tcp]
