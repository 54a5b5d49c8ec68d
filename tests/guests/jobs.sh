#!/bin/sh
# Runs in a guest. Each line from the host names a script beside this one, and is answered with its
# exit status.
cd "$(dirname "$0")" || exit
exec 3<>/dev/ttyS1
stty -echo <&3
echo ready >&3
while read -r job <&3; do
  /bin/sh -e "$job.sh" >"$job.out" 2>"$job.err" </dev/null 3>&-
  echo "$?" >&3
done
