"""Every bound that users can meet. docs/reference/limits.md lists them."""

KIB = 1 << 10
MIB = 1 << 20

MESSAGE_BYTES = 16 * MIB  # one task, or one result over MQTT
BROKER_PACKET_BYTES = 64 * MIB  # above MESSAGE_BYTES, so that an oversized task still gets its answer
FRAME_BYTES = 32 * MIB
INLINE_BYTES = 1 * MIB  # a larger array travels as a blob
INLINE_TOTAL_BYTES = 8 * MIB  # and so do smaller ones, past this much in one task or result
CHUNK_BYTES = 1 * MIB
SOURCE_BYTES = 1 * MIB
NESTING = 32
VALUE_NESTING = 200  # of what a function returns, and what `put` stores
JSON_CONTAINERS = 500_000  # lists and objects in one value: each costs far more memory than its text
NESTED_MSGPACK_BYTES = 4 * MIB  # the same bound, where containers cannot be counted cheaply
STRUCT_CHARACTERS = 64 * KIB  # that describe the fields of a structured array
ARGS = 256
AFTER = 1024
LABELS = 64
RETRIES = 100
COMMAND_BYTES = 128 * KIB  # its argv, env and cwd
GANG_SIZE = 256
LOGGED_ATTEMPTS = 128  # the latest attempts of a command, whose logs can be found
LOG_BYTES = 128 * MIB  # of one attempt on one node
NODE_LOG_BYTES = 2048 * MIB  # with its copies of other nodes' logs
NODE_LOGS = 100_000
KERNELS = 256  # that an operator adds
MODELS = 128
MODEL_FILES = 2048
REPLICAS = 256  # of one model
INFERENCE_BYTES = 256 * MIB  # one request, or one answer
INFERENCE_FRAME_BYTES = INFERENCE_BYTES + MIB  # with its names and shapes

WAITING_TASKS = 10_000  # per service
WAITING_BYTES = 256 * MIB  # per service
FINISHED_TASKS = 50_000  # per service, of those that are not durable
FINISHED_BYTES = 32 * MIB  # the same
SMALL_OUTPUT_BYTES = 1 * KIB  # a result's inline outputs are stored apart if they are larger
READ_RESULT_BYTES = 1024 * MIB  # per service, of such outputs once they have been read
CACHED_RESULTS = 2_000  # durable ones, in the coordinator's memory
CACHED_RESULT_BYTES = 16 * MIB
CACHED_FAILURES = 1_000  # per service, beside those: the status page searches them
LOADED_RESULTS = 4  # large ones at once, for a client that is behind. The rest wait on disk
LOOKED_UP_KEYS = 500  # in one query
EXPLAINED_TASKS = 2_000  # the latest finished, whose scores are kept
RETENTION_S = 24 * 3600.0

SPARE_DISK_BYTES = 64 * MIB  # that blobs leave for the ledger, and for the rest of the box
HOLDINGS = 100_000  # refs on one node
TOMBSTONES = 50_000  # deletions that wait for a node that is down
TOMBSTONES_KEPT = 1000  # the latest deletions are remembered even when no node is down
DATA_WAIT_S = 60.0  # for a node to come back with data that no other has
UNREAD_OUTPUT_S = 600.0  # before the unread output of a task that is not durable may be evicted

DEFAULT_TIMEOUT_S = 300.0
DEFAULT_RETRIES = 2
DEFAULT_MIN_RUNTIME_S = 3600.0
