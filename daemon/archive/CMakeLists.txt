rdmad_proto(rdmad_stored ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/archive/store.proto DEPS rdmad_wire)

# The store: versions in a shared folder.
rdmad_layer(
  SOURCES
    archive.cc archive_collector.cc claim_file.cc folder.cc part_write_job.cc part_write_jobs.cc
    part_writer.cc restorer.cc retention.cc shard_reader.cc store_claim.cc version_reader.cc
    version_write_job.cc
  USES actor base catalog fabric gpu parts plan rpc wire
  DEPS rdmad_safetensors rdmad_stored)
