# A script: makes the manual page OUTPUT from SOURCE, a page of the docs.
file(READ "${SOURCE}" text)
string(FIND "${text}" "\n" title_end)
string(SUBSTRING "${text}" ${title_end} -1 text)
string(REPLACE "\n## " "\n# " text "${text}")
string(REGEX REPLACE "\\[([^]]+)\\]\\([a-z.#/][^)]*\\)" "\\1" text "${text}")
file(WRITE "${OUTPUT}.md" "# NAME\n\n${NAME} - ${SUMMARY}\n\n# DESCRIPTION\n${text}
# SEE ALSO\n\nrdmad(8), rdmactl(1), and the other pages in share/doc/rdmad/docs.\n")
execute_process(
  COMMAND "${LOWDOWN}" -s -Tman --out-no-smarty "-Mtitle=${NAME}" "-Msection=${SECTION}"
          "-Msource=rdmad ${VERSION}" -o "${OUTPUT}" "${OUTPUT}.md"
  COMMAND_ERROR_IS_FATAL ANY)
