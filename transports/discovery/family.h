#pragma once

#include "transports/discovery/sysfs.h"

namespace rdmad {

// A kind of NIC, and the few ways in which it must be treated differently. Everything else about
// a device is asked of it, or found out by trying.
struct NicFamily {
  const char* name;
  bool is_efa = false;
  bool is_known = true;
  bool is_software = false;
  bool reports_true_speed = true;
  bool lacks_dma_buf = false;
  bool caps_pages = false;  // Its regions share one table of pages, which large models can fill.
};

// Goes by driver and PCI ID, before anything is created on the device. Names mean nothing, since
// udev changes them, and GUIDs can be zero.
const NicFamily& Classify(const SysfsDevice& device);

}  // namespace rdmad
