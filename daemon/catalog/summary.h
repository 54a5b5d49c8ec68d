#pragma once

// What the catalog knows of versions and their readers, as clients are told it.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/catalog/view.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::catalog {

// Zero if `then_micros` is the later, as it can be by another node's clock.
double SecondsSince(uint64_t then_micros, uint64_t now_micros);

void NameVersion(const ModelKey& model, const std::string& run, uint64_t number,
                 v1::VersionInfo& info);

v1::VersionInfo Summarise(const ModelKey& model, const wire::Version& version,
                          const Members& members);

// Those that are connected, by node.
std::vector<v1::VersionInfo::Reader> ListReaders(const ModelView& view, uint64_t now_micros);

using ReaderVisitor =
    absl::FunctionRef<void(const wire::Holding::Reader& listed, v1::VersionInfo::Reader reader)>;

// Visits each reader on a node that is still there.
void ForEachReader(const ModelView& view, uint64_t now_micros, ReaderVisitor visit);

}  // namespace rdmad::catalog
