#pragma once

// Lets tests use the names of all the daemon's layers without qualifying them.

namespace rdmad {

namespace api {}
namespace archive {}
namespace catalog {}
namespace config {}
namespace engine {}
namespace fabric {}
namespace gpu {}
namespace memory {}
namespace metrics {}
namespace parts {}
namespace plan {}
namespace pull {}
namespace push {}
namespace rpc {}
namespace serve {}

// NOLINTBEGIN(google-build-using-namespace)
using namespace api;
using namespace archive;
using namespace catalog;
using namespace config;
using namespace engine;
using namespace fabric;
using namespace gpu;
using namespace memory;
using namespace metrics;
using namespace parts;
using namespace plan;
using namespace pull;
using namespace push;
using namespace rpc;
using namespace serve;
// NOLINTEND(google-build-using-namespace)

}  // namespace rdmad
