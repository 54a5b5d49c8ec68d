# shellcheck shell=bash
# Completion for rdmad and rdmactl. Commands and flags come from --help, so they are never stale.
# The releases of CLI11 in the .deb and in the wheel differ in its capitals and its indents.

_rdmad_complete() {
  local program=${COMP_WORDS[0]} word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
  local each command='' commands='' choices=''
  if [[ $program == *rdmactl ]]; then
    commands=$("$program" --help | sed -n '/^Subcommands:/I,$s/^  \([a-z]\{1,\}\).*/\1/p')
    for each in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
      if [[ -z $command ]] && grep -qxF -- "$each" <<<"$commands"; then command=$each; fi
    done
  fi

  if [[ $word == -* ]]; then
    choices=$("$program" ${command:+"$command"} --help | sed -n -E 's/^ {2,10}(-., *)?(--[a-z-]*).*/\2/p')
  elif [[ $previous == --peer ]]; then
    choices=$(_rdmad_listed "$program" peers node)
  elif [[ -z $command && $previous != --socket ]]; then
    choices=$commands
  elif [[ $previous == "$command" && " push pull ls describe diff rm timeline " == *" $command "* ]]; then
    choices=$(_rdmad_listed "$program" ls model)
  fi

  # Not `compgen -W`, which would run what a name spells. With no match, the shell offers files.
  COMPREPLY=()
  while IFS= read -r each; do
    if [[ -n $each && $each == "$word"* ]]; then COMPREPLY+=("$(printf %q "$each")"); fi
  done <<<"$choices"
}

# _rdmad_listed PROGRAM COMMAND FIELD: that field's values, less any that JSON had to escape.
_rdmad_listed() {
  timeout 2 "$1" "$2" --json 2>/dev/null | sed -n 's/^      "'"$3"'": "\([^\\]*\)",\{0,1\}$/\1/p' | sort -u
}

complete -o default -F _rdmad_complete rdmad rdmactl
