"""Helpers that depend on no other package of eagle-swap."""

from typing import TYPE_CHECKING

from .import_utils import create_lazy_exports

if TYPE_CHECKING:
    from .compat import (
        cap_hub_timeout,
        compile_with_fallback,
        count_available_cores,
        count_tensor_bytes,
        cpu_supports_bf16,
        cpu_supports_fp16,
        create_autocast,
        generate_prepends_start_token,
        get_gpu_memory_fraction,
        get_installed_version,
        get_pillow_version,
        is_compiling,
        is_dtensor,
        is_torch_older_than,
        list_entry_points,
        llama_accepts_4d_attention_mask,
        require_timm_vision_transformer,
        require_transformers_5,
        set_gpu_memory_fraction,
        start_new_os_process_group,
        timm_supports_meta_device,
        to_fp64,
    )
    from .csv_io import read_columns
    from .file_io import (
        PathLike,
        normalize_records,
        open_text,
        read_json_object,
        read_json_values,
        read_records,
        read_strings,
        read_text,
        read_yaml,
    )
    from .formatting import (
        escape_control_characters,
        format_bytes,
        format_count,
        format_decimal,
        format_duration,
        format_score,
        format_truncated_list,
        summarize_exception,
    )
    from .http import DOWNLOAD_RETRY_POLICY, RetryPolicy, download_file, download_files
    from .hub import (
        InMemoryRepository,
        LocalRepository,
        check_location,
        check_tower_location,
        format_missing_tower_remedy,
        open_repository,
    )
    from .import_utils import find_package_directory, format_install_command, is_package_installed, require_packages
    from .inflection import add_indefinite_article, build_singular_table, pluralize_name
    from .launcher import is_main_rank
    from .logging import create_progress_bar, logger
    from .markup import collapse_whitespace, escape_csv_formula, escape_latex, escape_markdown, format_html_table
    from .records import check_unique_ids, get_text_field, normalize_id
    from .resume import check_format_version, check_resume_config
    from .synonyms import find_synonyms
    from .transformers_utils import remove_unused_generation_settings, suppress_transformers_logging
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)
