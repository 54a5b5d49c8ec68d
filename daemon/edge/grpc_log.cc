#include "daemon/edge/grpc_log.h"

#include "daemon/base/log.h"

#ifdef RDMAD_GRPC_LOGS_THROUGH_ABSEIL
#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#else
#include <grpc/support/log.h>
#endif

namespace rdmad::edge {

#ifdef RDMAD_GRPC_LOGS_THROUGH_ABSEIL

void RedirectGrpcLog() {
  struct Sink : absl::LogSink {
    void Send(const absl::LogEntry& entry) override { LogDebug("grpc: %s", entry.text_message()); }
  };
  static absl::NoDestructor<Sink> sink;  // gRPC's threads may log while the process exits.
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(sink.get());
}

#else

void RedirectGrpcLog() {
  gpr_set_log_function([](gpr_log_func_args* entry) { LogDebug("grpc: %s", entry->message); });
}

#endif

}  // namespace rdmad::edge
