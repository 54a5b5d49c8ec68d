# Flags, variables and the settings file.
rdmad_layer(
  SOURCES
    encryption.cc etcd_url.cc host_facts.cc nccl_settings.cc options.cc requirements.cc settings.cc
    sharing.cc spelling.cc toml_file.cc transports.cc tuning.cc
  USES base memory pull rpc wire
  DEPS rdmad_transports CLI11::CLI11 tomlplusplus::tomlplusplus)
