#pragma once

// Summaries of versions and their readers, for clients.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/catalog/view.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::catalog {

// Returns zero if `then_micros` is later, which another node's clock can cause.
double SecondsSince(uint64_t then_micros, uint64_t now_micros);

void NameVersion(const ModelKey& model, const std::string& run, uint64_t number,
                 v1::VersionInfo& info);

v1::VersionInfo Summarise(const ModelKey& model, const wire::Version& version,
                          const Members& members);

// The connected readers, ordered by node.
std::vector<v1::VersionInfo::Reader> ListReaders(const ModelView& view, uint64_t now_micros);

using ReaderVisitor =
    absl::FunctionRef<void(const wire::Holding::Reader& listed, v1::VersionInfo::Reader reader)>;

// Visits each reader on a node that is still there.
void ForEachReader(const ModelView& view, uint64_t now_micros, ReaderVisitor visit);

}  // namespace rdmad::catalog
