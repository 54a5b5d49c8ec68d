# The reader's side of a transfer.
rdmad_layer(
  SOURCES
    archive_attempt.cc copy_advertiser.cc copy_cache.cc copy_layout.cc delivery.cc delta_policy.cc
    describe_job.cc fetch_split.cc install_watch.cc local_gather.cc peer_attempt.cc peer_fetch.cc pin.cc
    pull_request.cc pull_service.cc relays.cc remote_lease.cc remote_stream.cc replanning.cc
    slow_relay_detector.cc source.cc source_read.cc subscriber.cc verify_job.cc
    version_choice.cc version_copy.cc version_search.cc vote_counter.cc
  USES actor archive base catalog engine fabric gpu memory metrics parts plan rpc wire)

# The simulations link their own versions of these, so each needs an object file to itself.
set_source_files_properties(peer_fetch.cc slow_relay_detector.cc version_choice.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
