//! Grafts, acceptance and draft depth.

use quantloom_mtp::{AcceptanceCounter, Cycle, Module, SHARD, Stored, advise, check, graft_config, remove_from_config};
use serde_json::json;

#[test]
fn a_graft_passes_the_check_and_each_fault_fails_it() {
    let (name, before) = ("language_model.mtp.fc.scales", json!({"text_config": {}, "quantization": {"bits": 3}}));
    let (mut config, index) = (before.clone(), json!({"weight_map": {name: SHARD}}));
    graft_config(&mut config, &[Module { path: "language_model.mtp.fc".into(), bits: 4, group: 64 }]);
    let (head, raw) =
        (Stored { name, shape: &[1], file: SHARD }, Stored { name: "conv1d.weight", shape: &[8, 1, 4], file: "" });
    assert!(check(&config, &index, &[head, raw]).is_empty());
    let faults = [
        (check(&config, &index, &[raw]), "no shard holds one"),
        (check(&config, &json!({}), &[head]), "the index does not"),
        (check(&config, &index, &[Stored { file: "mtp.safetensors", ..head }]), "loaders do not read"),
        (check(&config, &index, &[head, Stored { shape: &[8, 4, 1], ..raw }]), "twice"),
        (check(&before, &index, &[head]), "both at the top"),
        (check(&before, &index, &[head]), "no quantization entry"),
    ];
    for (found, message) in faults {
        assert!(found.iter().any(|fault| fault.contains(message)), "{message}: {found:?}");
    }
    remove_from_config(&mut config);
    assert_eq!((&config["quantization"], check(&config, &index, &[raw])), (&before["quantization"], vec![]));
}

#[test]
fn a_depth_is_judged_only_after_accepted_drafts_that_the_text_follows() {
    let mut counter = AcceptanceCounter::default();
    counter.add([(1, 1, Some(1)), (2, 3, Some(2)), (4, 4, Some(4))]);
    counter.add([(1, 1, Some(9)), (2, 2, Some(2))]);
    counter.add([(1, 5, Some(1)), (2, 2, Some(2))]);
    let rates: Vec<_> = counter.rates(3).iter().map(|at| (at.drafts, at.rate)).collect();
    assert_eq!(rates, [(3, Some(2.0 / 3.0)), (1, Some(0.0)), (0, None)]);
}

#[test]
fn the_shallower_depth_wins_within_noise() {
    let at = advise(&[0.674], &[47.7, 31.8].map(Cycle::exact)).unwrap().depths[1];
    assert!((at.tokens_per_second - 53.2).abs() < 0.05 && (at.gain - 1.12).abs() < 0.005);
    let (rates, speeds) = ([0.674, 0.5], [47.7, 31.8, 26.8]);
    assert_eq!(advise(&rates, &speeds.map(Cycle::exact)).unwrap().depth, 2);
    assert_eq!(advise(&rates, &speeds.map(Cycle::single_run)).unwrap().depth, 1);
    assert!(advise(&[1.2], &[Cycle::exact(1.0)]).is_err() && advise(&[], &speeds.map(Cycle::exact)).is_err());
}
