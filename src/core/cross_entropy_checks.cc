#include "core/cross_entropy_checks.h"

#include <cmath>
#include <cstdint>

#include "core/checks.h"

namespace narrowbit {

Status check(const char* name, const CrossEntropy& rows) {
  NARROWBIT_RETURN_IF_ERROR(check(name, rows.logits));
  const Shape& shape = rows.logits.shape;
  if (rows.padding < 0 || rows.padding >= shape.columns) {
    return Status::invalid_argument(name, " has shape ", shape, " and padding ", rows.padding,
                                    "; leave at least one column for a class");
  }
  if (rows.other_classes < 0 || rows.other_classes > kMaxExtent - shape.columns) {
    return Status::invalid_argument(name, " has other_classes ", rows.other_classes,
                                    "; pass from 0 to ", kMaxExtent - shape.columns);
  }
  if (rows.softcap != 0.0F && (rows.softcap < 0.0F || !std::isnormal(rows.softcap))) {
    return Status::invalid_argument(name, " has softcap ", rows.softcap,
                                    "; pass a positive number, or 0 for no cap");
  }
  if (rows.z_loss < 0.0F || !std::isfinite(rows.z_loss)) {
    return Status::invalid_argument(name, " has z_loss ", rows.z_loss, "; pass 0 or more");
  }
  if (std::isnan(rows.label_smoothing) || rows.label_smoothing < 0.0F ||
      rows.label_smoothing > 1.0F) {
    return Status::invalid_argument(name, " has label_smoothing ", rows.label_smoothing,
                                    "; pass from 0 to 1");
  }
  NARROWBIT_RETURN_IF_ERROR(check_buffer(name, "labels", rows.labels, shape.size()));
  return check_buffer(name, "summaries", rows.summaries, shape.size());
}

Status check(const CrossEntropyArgs& args) {
  NARROWBIT_RETURN_IF_ERROR(check("cross_entropy: rows", args.rows));
  const bool finishes = args.losses != nullptr || args.gradient != nullptr;
  if (finishes && args.rows.other_classes > 0 && !args.is_summarized) {
    return Status::invalid_argument("cross_entropy: other_classes is ", args.rows.other_classes,
                                    ", so losses and gradients need all shards' summaries; merge ",
                                    "those, and set is_summarized");
  }
  if (args.gradient == nullptr) return {};
  return check_buffer("cross_entropy: gradient", "data", args.gradient,
                      args.rows.logits.shape.size());
}

}  // namespace narrowbit
