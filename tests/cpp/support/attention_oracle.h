// Attention from its definition, one query at a time, and the verdict on a back end's results.
#pragma once

#include <string>
#include <vector>

#include "support/attention_problem.h"

namespace narrowbit::test {

class AttentionOracle {
 public:
  explicit AttentionOracle(const AttentionProblem& problem);

  /// A line for each result that is wrong, or nothing.
  ///
  /// Against float64, both the root-mean-square error and the worst one may be twice those of a
  /// naive attention in the problem's dtype. What follows from seeing nothing must be exact.
  [[nodiscard]] std::string faults(const AttentionResults<float>& actual) const;

 private:
  AttentionSpec spec_;
  std::vector<bool> active_queries_;  ///< [batch, queries, query_heads]: sees a key.
  std::vector<bool> active_keys_;     ///< [batch, keys, key_heads]: is seen.
  AttentionResults<double> exact_;
  AttentionResults<float> naive_;
};

}  // namespace narrowbit::test
