//! Plans, cost tables, receipts and manifests, and a card's marks and front matter after the first zero byte.
#![no_main]

use quantloom::{CostTable, Plan, Receipt, update_card};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (folder, mut parts) = (tempfile::tempdir().unwrap(), bytes.splitn(2, |&byte| byte == 0));
    for name in ["quantloom.json", "README.md", "config.json", "model.safetensors"] {
        std::fs::write(folder.path().join(name), parts.next().unwrap_or_default()).unwrap();
    }
    let path = folder.path().join("quantloom.json");
    _ = (Plan::read(&path), CostTable::read(&path), Receipt::read(&path), update_card(folder.path(), None));
});
