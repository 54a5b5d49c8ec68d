#pragma once

#include "transports/discovery/sysfs.h"

namespace rdmad {

// A kind of NIC, and its few special cases. Everything else about a device is queried from it, or
// found by trying.
struct NicFamily {
  const char* name;
  bool is_efa = false;
  bool is_known = true;
  bool is_software = false;
  bool reports_true_speed = true;
  bool lacks_dma_buf = false;
  bool caps_pages = false;  // Its regions share one page table, which large models can fill.
};

// Classifies by driver and PCI ID, before anything is created on the device. Names are no use,
// because udev changes them, and GUIDs can be zero.
const NicFamily& Classify(const SysfsDevice& device);

}  // namespace rdmad
