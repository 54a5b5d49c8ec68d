# Mailboxes, replies, timers and supervision.
rdmad_layer(
  SOURCES admission.cc mailbox.cc supervisor.cc thread_runtime.cc
  USES base)
