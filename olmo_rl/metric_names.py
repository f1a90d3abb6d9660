"""The name of every metric. Code that logs or reads one takes its name from here.

docs/metrics.md says what each means, and a test holds the two lists equal. Names follow open-instruct's where it has
one, and are never changed. A name with a `{PLACEHOLDER}` stands for a family: fill it in with `str.format`.
"""

# Rewards and lengths.
STEP = "step"
EPOCH = "epoch"
REWARD = "scores"
VERIFIER_REWARD = "objective/verifiable_reward"
CORRECT_RATE = "objective/verifiable_correct_rate"
DATASET_CORRECT_RATE = "objective/{DATASET}_correct_rate"
DATASET_REWARD = "objective/{DATASET}_reward"
PART_SCORE = "reward/{PART}"
VERIFIER_PASS_RATE = "pass_rate/{VERIFIER}"
LENGTH_MEAN = "val/sequence_lengths"
LENGTH_MIN = "val/sequence_lengths_min"
LENGTH_MAX = "val/sequence_lengths_max"
STOP_RATE = "val/stop_rate"
VERIFIER_TIMEOUTS = "verifier/timeouts"
VERIFIER_CRASHES = "verifier/crashes"
VERIFIER_ERRORS = "verifier/errors"

# The batch.
GROUPS = "batch/total_prompts"
EPISODES = "batch/episodes"
FILTERED_GROUPS = "batch/filtered_prompts"
FAILED_GROUPS = "batch/failed_prompts"
RETIRED_PROMPTS = "batch/retired_prompts"
MASKED_EPISODES = "batch/masked_episodes"
UNSCORED_EPISODES = "batch/unscored_episodes"
NON_FINITE_EPISODES = "batch/non_finite_episodes"
STALENESS_MEAN = "batch/staleness_mean"
STALENESS_MAX = "batch/staleness_max"
MULTI_VERSION_SHARE = "batch/multi_version_share"
TRAINED_TOKENS = "batch/trained_tokens"
GENERATED_TOKENS = "batch/generated_tokens"

# The loss and the optimizer.
POLICY_LOSS = "loss/policy_avg"
KL_LOSS = "loss/kl_avg"
KL = "objective/kl_avg"
ENTROPY = "policy/entropy_avg"
RATIO = "val/ratio"
CLIPPED_SHARE = "policy/clipfrac_avg"
RHO_LIMITED_SHARE = "val/rho_clipfrac"
HELD_BACK_SHARE = "policy/held_back_frac"
LOGPROB_GAP = "debug/vllm_vs_local_logprob_diff_mean"
TEACHER_KL = "objective/teacher_kl"
LOSS_FIGURE = "loss/own/{NAME}"
GRAD_NORM = "optim/grad_norm"
SKIPPED_UPDATES = "optim/skipped_updates"
LEARNING_RATE = "lr"

# Time.
TIME_TOTAL = "time/total"
TIME_WAITING = "time/trainer_waiting_for_data"
TIME_TRAINING = "time/training"
TIME_WEIGHT_SYNC = "time/weight_sync"
TIME_GENERATION = "time/generation"
TIME_SCORING = "time/reward"
TIME_SAVING = "time/saving"
TIME_EVALUATION = "time/evaluation"
TOKENS_PER_SECOND = "tokens_per_second"
ENGINE_RESTARTS = "engine/restarts"
ENGINE_CACHE_USE = "engine/cache_use"
ENGINE_PREEMPTIONS = "engine/preemptions"

# Mixtures of experts.
EXPERT_IMBALANCE = "moe/load_imbalance"
LAYER_IMBALANCE = "moe/load_imbalance/{LAYER}"
ROUTING_DISAGREEMENT = "moe/routing_disagreement"
REPLAYED_TOKENS = "moe/replayed_tokens"

# The learners' GPUs.
GPU_PEAK_GIB = "gpu/peak_memory_gib"
GPU_PEAK_SHARE = "gpu/peak_memory_share"
GPU_ALLOCATION_RETRIES = "gpu/allocation_retries"
MFU = "gpu/mfu"

# Logged by OLMo-core.
SAVE_DURATION = "checkpoint/save_duration_s"
TOTAL_TOKENS = "throughput/total tokens"
STEPS_PER_SECOND = "throughput/device/BPS"
STEPS_PER_SECOND_MEAN = "throughput/device/BPS (actual avg)"
DATA_LOADING_SECONDS = "throughput/device/data loading (s)"
DATA_LOADING_SHARE = "throughput/device/data loading (%)"

# Episodes of several turns.
TURNS = "episode/turns"
TOOL_CALLS = "tools/calls"
TOOL_ERROR_RATE = "tools/error_rate"
TOOL_SECONDS = "tools/seconds"

# Evaluation. FIGURE is a key of a set's summary, such as `pass_at_k`.
EVAL_PREFIX = "eval/"
EVAL_FIGURE = "eval/{FIGURE}"
EVAL_SET_FIGURE = "eval/{SET}/{FIGURE}"

# Reward models. Their held-out figures are `EVAL_FIGURE`s.
TRAIN_FIGURE = "train/{FIGURE}"
