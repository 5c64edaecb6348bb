"""megaaot.h and megaaot_aot.h for ctypes. Don't edit: python/declare.py writes this.

Each of FUNCTIONS has the type of its result, and then those of its arguments.
"""

# fmt: off
# ruff: noqa
from ctypes import *
from typing import Any

MEGAAOT_VERSION = "0.1.0"
MEGAAOT_FROM_LAUNCHER = (-1)
MEGAAOT_ANY_SLOT = (-1)
MEGAAOT_RECEIPT_LAPS = 5
class megaaot_status(c_int): pass
MEGAAOT_OK = 0
MEGAAOT_INVALID = 2
MEGAAOT_MISS = 3
MEGAAOT_CORRUPT = 4
MEGAAOT_ENVIRONMENT = 5
megaaot_env_callback = CFUNCTYPE(None, c_char_p, c_char_p, c_char_p, c_void_p)
megaaot_event_callback = CFUNCTYPE(None, c_char_p, c_char_p, c_void_p)
megaaot_read_function = CFUNCTYPE(c_int, c_char_p, c_void_p, c_void_p)
class megaaot_id(Structure):
    _fields_ = [("bytes", c_char * 128)]
class megaaot_tensor(Structure):
    _fields_ = [("name", c_char_p), ("role", c_char_p), ("type", c_char_p), ("rank", c_size_t), ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("data", c_void_p), ("bytes", c_size_t)]
class megaaot_address_map(Structure):
    _fields_ = [("arenas", c_uint64), ("area_bytes", c_uint64), ("constants", c_uint64), ("constants_end", c_uint64), ("constant_bytes_max", c_size_t), ("slot_count", c_int), ("saved_area_count", c_int)]
class megaaot_call(Structure):
    _fields_ = [("graph", c_char_p), ("round", c_int), ("is_first", c_int), ("seed", c_uint64)]
megaaot_call_function = CFUNCTYPE(c_int, POINTER(megaaot_call), c_void_p)
class megaaot_group(Structure):
    _fields_ = [("name", c_char_p), ("mesh_ranks", c_int), ("axis_count", c_int), ("sizes", POINTER(c_int)), ("strides", POINTER(c_int))]
class megaaot_message(Structure):
    _fields_ = [("is_send", c_int), ("peer", c_int), ("is_shift", c_int), ("data", c_void_p), ("bytes", c_size_t)]
class megaaot_collective(Structure):
    _fields_ = [("operation", c_char_p), ("type", c_char_p), ("data", c_void_p), ("bytes", c_size_t), ("communicator", c_char_p), ("contents", c_char_p), ("source", c_void_p), ("source_bytes", c_size_t), ("group", POINTER(megaaot_group)), ("ranks", c_int), ("root", c_int), ("reduction", c_char_p), ("factor", c_double), ("factor_data", c_void_p), ("send_counts", POINTER(c_uint64)), ("receive_counts", POINTER(c_uint64)), ("messages", POINTER(megaaot_message)), ("message_count", c_size_t)]
class megaaot_gradient(Structure):
    _fields_ = [("type", c_char_p), ("bytes", c_size_t), ("bucket", c_size_t), ("offset", c_size_t)]
class megaaot_count(Structure):
    _fields_ = [("name", c_char_p), ("count", c_int64)]
class megaaot_phase(Structure):
    _fields_ = [("name", c_char_p), ("ms", c_double)]
class megaaot_receipt(Structure):
    _fields_ = [("label", c_char_p), ("error", c_char_p), ("key", c_char_p), ("gpu_name", c_char_p), ("ranks", c_int64), ("warmup", c_int64), ("steps", c_int64), ("tokens", c_int64), ("peak_memory_bytes", c_int64), ("gpu_memory_bytes", c_int64), ("multiprocessors", c_int64), ("cuda", c_int64), ("elapsed_ms", c_double), ("lap_step_ms", c_double * 5), ("first_step_at", c_double), ("requested_graphs", c_char_p), ("observed_graphs", c_char_p), ("requested_compiled", c_int), ("compiled_while_timed", c_int), ("shapes", POINTER(megaaot_count)), ("kernels", POINTER(megaaot_count)), ("startup", POINTER(megaaot_phase)), ("load", POINTER(megaaot_phase)), ("compilers", POINTER(c_char_p)), ("shape_count", c_size_t), ("kernel_count", c_size_t), ("startup_count", c_size_t), ("load_count", c_size_t), ("compiler_count", c_size_t)]

FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "megaaot_version": (c_char_p,),
    "megaaot_last_error": (c_char_p,),
    "megaaot_apply_env_defaults": (megaaot_status, megaaot_env_callback, c_void_p,),
    "megaaot_request_from_lock": (megaaot_status, c_char_p, POINTER(c_void_p),),
    "megaaot_request_from_revision": (megaaot_status, c_char_p, c_char_p, POINTER(c_void_p),),
    "megaaot_request_free": (None, c_void_p,),
    "megaaot_request_dim": (megaaot_status, c_void_p, c_char_p, c_int64,),
    "megaaot_request_int": (megaaot_status, c_void_p, c_char_p, c_int64,),
    "megaaot_request_float": (megaaot_status, c_void_p, c_char_p, c_double,),
    "megaaot_request_bool": (megaaot_status, c_void_p, c_char_p, c_int,),
    "megaaot_request_string": (megaaot_status, c_void_p, c_char_p, c_char_p,),
    "megaaot_request_bind": (megaaot_status, c_void_p, c_char_p, c_void_p, c_size_t,),
    "megaaot_request_option": (megaaot_status, c_void_p, c_char_p, c_char_p,),
    "megaaot_request_on_event": (megaaot_status, c_void_p, megaaot_event_callback, c_void_p,),
    "megaaot_prefetch": (megaaot_status, c_void_p, c_char_p,),
    "megaaot_request_reader": (megaaot_status, c_void_p, megaaot_read_function, c_void_p,),
    "megaaot_launcher": (megaaot_status, POINTER(c_int), POINTER(c_int), POINTER(c_int),),
    "megaaot_make_id": (megaaot_status, POINTER(megaaot_id),),
    "megaaot_communicator_from_id": (megaaot_status, POINTER(megaaot_id), c_int, c_int, c_double, POINTER(c_void_p),),
    "megaaot_communicator_from_file": (megaaot_status, c_char_p, c_int, c_int, c_double, POINTER(c_void_p),),
    "megaaot_communicator_from_nccl": (megaaot_status, c_void_p, c_double, POINTER(c_void_p),),
    "megaaot_communicator_stand_in": (megaaot_status, c_int, c_int, POINTER(c_void_p),),
    "megaaot_communicator_free": (None, c_void_p,),
    "megaaot_request_communicator": (megaaot_status, c_void_p, c_char_p, c_void_p,),
    "megaaot_meet": (megaaot_status, c_void_p, c_char_p, c_double,),
    "megaaot_communicator_check": (megaaot_status, c_void_p,),
    "megaaot_should_record": (c_int, c_void_p,),
    "megaaot_request_roll_call": (megaaot_status, c_void_p,),
    "megaaot_enroll": (megaaot_status, c_void_p, c_void_p,),
    "megaaot_decline": (megaaot_status, c_void_p, c_char_p,),
    "megaaot_load": (megaaot_status, c_void_p, POINTER(c_void_p),),
    "megaaot_look_up": (megaaot_status, c_void_p,),
    "megaaot_last_error_is_from_cache": (c_int,),
    "megaaot_unload": (None, c_void_p,),
    "megaaot_bundle_key": (c_char_p, c_void_p,),
    "megaaot_find_tensor": (megaaot_status, c_void_p, c_char_p, POINTER(POINTER(megaaot_tensor)),),
    "megaaot_tensor_at": (POINTER(megaaot_tensor), c_void_p, c_size_t,),
    "megaaot_write_tensor": (megaaot_status, c_void_p, c_char_p, c_void_p, c_size_t, c_void_p,),
    "megaaot_set_random": (None, c_void_p, c_uint64, c_uint64,),
    "megaaot_random_offset": (c_uint64, c_void_p,),
    "megaaot_find_graph": (megaaot_status, c_void_p, c_char_p, POINTER(c_void_p),),
    "megaaot_launch": (megaaot_status, c_void_p, c_void_p,),
    "megaaot_pause_name": (c_char_p, c_void_p, c_size_t,),
    "megaaot_launch_part": (megaaot_status, c_void_p, c_size_t, c_void_p,),
    "megaaot_check_assumptions": (megaaot_status, c_void_p, c_void_p,),
    "megaaot_failed_assumption": (c_int, c_void_p,),
    "megaaot_block_name": (c_char_p, c_void_p, c_size_t,),
    "megaaot_launch_block": (megaaot_status, c_void_p, c_size_t, c_void_p,),
    "megaaot_watch_modules": (megaaot_status,),
    "megaaot_stop_watching": (None,),
    "megaaot_addresses": (POINTER(megaaot_address_map),),
    "megaaot_arena_create": (megaaot_status, c_int, POINTER(megaaot_tensor), c_size_t, c_size_t, POINTER(c_void_p),),
    "megaaot_arena_reserve": (megaaot_status, c_int, POINTER(megaaot_tensor), c_size_t, c_size_t, POINTER(c_void_p),),
    "megaaot_arena_move": (megaaot_status, c_void_p, c_size_t, POINTER(c_void_p),),
    "megaaot_arena_release_scratch": (megaaot_status, c_void_p,),
    "megaaot_arena_bytes": (c_uint64,),
    "megaaot_arena_free": (None, c_void_p,),
    "megaaot_request_from_arena": (megaaot_status, c_char_p, c_void_p, c_size_t, c_void_p, POINTER(c_void_p),),
    "megaaot_record_begin": (megaaot_status, c_void_p, c_void_p, POINTER(c_void_p),),
    "megaaot_record_free": (megaaot_status, c_void_p,),
    "megaaot_scratch_alloc": (c_void_p, c_size_t, c_int, c_void_p,),
    "megaaot_constant_alloc": (c_void_p, c_size_t, c_int, c_void_p,),
    "megaaot_alloc_free": (None, c_void_p, c_size_t, c_int, c_void_p,),
    "megaaot_record_tensor": (megaaot_status, c_void_p, POINTER(megaaot_tensor), c_size_t,),
    "megaaot_record_gradients": (megaaot_status, c_void_p,),
    "megaaot_record_constant": (megaaot_status, c_void_p, c_void_p, c_size_t,),
    "megaaot_record_reads": (megaaot_status, c_void_p, c_char_p,),
    "megaaot_record_graph": (megaaot_status, c_void_p, c_char_p, c_void_p,),
    "megaaot_record_random": (megaaot_status, c_void_p, c_void_p, c_void_p, c_uint64,),
    "megaaot_record_redirect": (megaaot_status, c_void_p, c_void_p, c_void_p,),
    "megaaot_record_note": (megaaot_status, c_void_p, c_char_p, c_char_p,),
    "megaaot_bundle_note": (c_char_p, c_void_p, c_char_p,),
    "megaaot_mark_cut": (megaaot_status, c_void_p, POINTER(megaaot_tensor), c_size_t, c_size_t, c_void_p,),
    "megaaot_record_finish": (megaaot_status, c_void_p, megaaot_call_function, megaaot_call_function, c_void_p,),
    "megaaot_write_lock": (megaaot_status, c_void_p, c_char_p,),
    "megaaot_mark_assumption": (megaaot_status, c_void_p, c_char_p, c_void_p, c_size_t, c_char_p, c_void_p,),
    "megaaot_mark_pause": (megaaot_status, c_void_p, c_char_p, c_void_p,),
    "megaaot_record_undo": (megaaot_status, c_void_p, c_void_p, c_void_p, c_size_t,),
    "megaaot_request_saved_area": (megaaot_status, c_void_p, c_int,),
    "megaaot_saved_alloc": (c_void_p, c_size_t, c_int, c_void_p,),
    "megaaot_mark_collective": (megaaot_status, c_void_p, POINTER(megaaot_collective), c_size_t, c_void_p,),
    "megaaot_mark_ready": (megaaot_status, c_void_p, POINTER(megaaot_collective), c_size_t, c_void_p,),
    "megaaot_mark_join": (megaaot_status, c_void_p, c_void_p,),
    "megaaot_record_for_any_rank": (megaaot_status, c_void_p,),
    "megaaot_stand_in": (megaaot_status, POINTER(megaaot_collective), c_size_t, c_void_p,),
    "megaaot_pack_buckets": (megaaot_status, POINTER(megaaot_gradient), c_size_t, c_size_t, c_size_t, c_size_t, c_int,),
    "megaaot_format_receipt": (megaaot_status, POINTER(megaaot_receipt), c_size_t, POINTER(c_char_p), POINTER(c_char_p),),
}
