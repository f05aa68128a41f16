"""`nnabla.config`. Scripts may read and set any option; only `nnp_param_format` has an effect."""

from configparser import RawConfigParser

__all__ = ["nnabla_config"]

nnabla_config = RawConfigParser()
nnabla_config.read_dict(
    {
        "DATA_ITERATOR": {
            "cache_file_format": ".npy",
            "data_source_buffer_max_size": "1073741824",
            "data_source_file_cache_location": "",
            "data_source_file_cache_num_of_threads": "10",
            "data_source_file_cache_size": "100",
        },
        "LOG": {"log_console_level": "INFO", "log_file_name": ""},
        "MISC": {"misc_show_progress": "True", "nnp_param_format": ".h5"},
    }
)
