// The operands of each plan, in the order that fastcnn/backends/cpu passes them.
#pragma once

namespace fastcnn {

// A convolution or a linear layer. kMask holds the statistics if a training-mode batch norm
// follows. The operands from kNormMean to kResidual are those of a folded eval-mode batch norm.
enum class ForwardOperand {
  kInput,
  kWeight,
  kBias,
  kOutput,
  kMask,
  kNormMean,
  kNormVariance,
  kNormWeight,
  kNormBias,
  kResidual,
  kPrepared  // See Plan::prepare.
};

// kMask is the output after a ReLU, a deferred output, or the mask bytes of a pooling epilogue.
// Gradients that are null are not computed.
enum class BackwardOperand {
  kGradOutput,
  kInput,
  kWeight,
  kMask,
  kGradInput,
  kGradWeight,
  kGradBias
};

enum class NormForwardOperand {
  kInput,
  kWeight,
  kBias,
  kResidual,
  kRunningMean,
  kRunningVariance,
  kOutput,
  kStats
};

// kGradInput may alias kInput.
enum class NormBackwardOperand {
  kGradOutput,
  kInput,
  kWeight,
  kBias,
  kReluOutput,
  kStats,
  kGradInput,
  kGradWeight,
  kGradBias,
  kGradResidual
};

enum class LossForwardOperand { kLogits, kTarget, kWeight, kLoss, kGradLogits };

// kGradLogits may alias kSavedGradLogits.
enum class LossBackwardOperand { kGradLoss, kSavedGradLogits, kGradLogits };

enum class PoolOperand { kSource, kDestination, kMask };

enum class DropoutOperand { kInput, kSeed, kOutput };

}  // namespace fastcnn
