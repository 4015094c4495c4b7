//! config.json.
#![no_main]

use quantloom::arch;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(config) = serde_json::from_slice(bytes) else { return };
    _ = (arch::module_quantization(&config, "a"), arch::stop_tokens(&config, &config, None));
    if let Ok(model) = arch::Model::from_config(&config) {
        _ = (arch::mlx_config(&config, &model), model.parameters(), model.cache_bytes(8192));
    }
});
