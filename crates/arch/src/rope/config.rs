//! Gathers a config's RoPE fields into one `rope_parameters`, which means to mlx-lm what they mean to their runtime.

use serde_json::{Map, Value};

use super::frequencies::{yarn_amplitude, yarn_gain};
use crate::Error;
use crate::fields::Fields;
use crate::settings::Settings;

const CONTEXT: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

/// The three places for RoPE's fields.
struct Stated {
    parameters: Option<Map<String, Value>>,
    scaling: Option<Map<String, Value>>,
    theta: Option<Value>,
}

/// `nested` says that the architecture rotates a part of each head, and that mlx-lm reads only `rope_parameters`.
pub(crate) fn settle(settings: &mut Settings, model_type: &str, nested: bool) -> Result<(), Error> {
    let stated = Stated {
        parameters: take_table(settings, "rope_parameters")?,
        scaling: take_table(settings, "rope_scaling")?,
        theta: settings.remove("rope_theta"),
    };
    let mut rope = match settings.is_mlx() {
        true => as_mlx_lm_reads(stated, settings, model_type, nested)?,
        false => as_transformers_reads(stated, settings)?,
    };
    if nested && rope.get(SHARE).is_none() {
        rope[SHARE] = 0.25.into();
    }
    let fields = Fields::new(&rope);
    let kind = fields.text("rope_type")?;
    if kind == "proportional" {
        fields.support_only_if(
            !nested,
            "rope_type",
            "is \"proportional\", which MLX gets wrong in this architecture",
        )?;
    } else if !nested {
        let is_whole = fields.real_or(SHARE, 1.0)? == 1.0 && settings.fields().real_or(SHARE, 1.0)? == 1.0;
        fields.support_only_if(is_whole, SHARE, "must be 1, since MLX ignores it and rotates the whole head")?;
    }
    let is_applied = kind == "default" || model_type != "qwen3_moe";
    fields.support_only_if(is_applied, "rope_scaling", "must be absent, since MLX ignores it in this architecture")?;
    settings.set("rope_parameters", rope);
    Ok(())
}

/// An empty table counts as none. Nulls go, since mlx-lm would take them for values.
fn take_table(settings: &mut Settings, key: &str) -> Result<Option<Map<String, Value>>, Error> {
    let mut table = match settings.remove(key) {
        None => return Ok(None),
        Some(Value::Object(table)) => table,
        Some(_) => return Err(Error::field(key, "must be an object")),
    };
    if table.values().any(Value::is_object) {
        return Err(Error::field(key, "has a table for each kind of layer, which this architecture does not read"));
    }
    table.retain(|_, value| !value.is_null());
    Ok(Some(table).filter(|table| !table.is_empty()))
}

fn as_transformers_reads(stated: Stated, settings: &mut Settings) -> Result<Value, Error> {
    // `rope_scaling` takes the place of `rope_parameters` whole, its theta included.
    let displaced = stated.scaling.as_ref().and(stated.parameters.as_ref());
    let displaced_theta = displaced.and_then(|table| table.get("rope_theta")?.as_f64());
    let mut table = stated.scaling.or(stated.parameters).unwrap_or_default();
    table.entry("rope_theta").or_insert(stated.theta.unwrap_or(10_000.0.into()));
    if let Some(share) = settings.fields().get(SHARE) {
        table.entry(SHARE).or_insert_with(|| share.clone());
    }
    let older_name = table.shift_remove("type");
    table.entry("rope_type").or_insert(older_name.unwrap_or("default".into()));
    let mut rope = Value::from(table);

    let theta = Fields::new(&rope).real("rope_theta")?;
    if let Some(displaced) = displaced_theta.filter(|&displaced| displaced != theta) {
        settings.remarks.push(format!(
            "rope_scaling replaces rope_parameters, as in transformers, so rope_theta is {theta}; to keep \
             {displaced}, state it in rope_scaling"
        ));
    }
    match Fields::new(&rope).text("rope_type")? {
        "default" | "linear" | "proportional" => {}
        "llama3" => state_context(&mut rope, settings.fields())?,
        "yarn" => {
            state_context(&mut rope, settings.fields())?;
            translate_yarn(&mut rope, settings.fields())?;
        }
        other => return Err(unknown_scaling(other)),
    }
    Ok(rope)
}

fn unknown_scaling(kind: &str) -> Error {
    let cause = match kind {
        "dynamic" => "which mlx-lm 0.31 cannot load; without rope_scaling the model is the same within its context",
        "longrope" => "whose short factors MLX ignores",
        _ => "and these are supported: default, linear, llama3, yarn, proportional",
    };
    Error::field("rope_type", format!("is {kind:?}, {cause}"))
}

/// The context of training: the config's own field, or the table's, or the whole context.
fn state_context(rope: &mut Value, config: Fields) -> Result<(), Error> {
    if config.get(CONTEXT).is_some() {
        rope[CONTEXT] = config.size(CONTEXT)?.into();
    } else if rope.get(CONTEXT).is_none() {
        rope[CONTEXT] = whole_context(config)?.into();
    }
    Ok(())
}

/// Architectures with another default than this have spelled theirs out.
fn whole_context(config: Fields) -> Result<u64, Error> {
    Ok(config.real_or("max_position_embeddings", 2048.0)? as u64)
}

/// mlx-lm knows neither `attention_factor` nor `truncate`, and applies `mscale` also where it stands alone.
fn translate_yarn(rope: &mut Value, config: Fields) -> Result<(), Error> {
    if rope.get("factor").is_none() {
        rope["factor"] = (whole_context(config)? as f64 / Fields::new(rope).real(CONTEXT)?).into();
    }
    for (key, default) in [("beta_fast", 32.0), ("beta_slow", 1.0)] {
        if rope[key] == 0.0 {
            rope[key] = default.into();
        }
    }
    let fields = Fields::new(rope);
    fields.support_only_if(
        fields.flag_or("truncate", true)?,
        "truncate",
        "must be true in YaRN, since MLX ignores it",
    )?;
    let factor = fields.real("factor")?;
    let has_both = fields.number_or("mscale", 0.0)? != 0.0 && fields.number_or("mscale_all_dim", 0.0)? != 0.0;
    let in_mlx = yarn_amplitude(fields)?;
    let amplitude = fields.real_or("attention_factor", if has_both { in_mlx } else { yarn_gain(factor, 1.0) })?;
    if (amplitude - in_mlx).abs() < 1e-9 {
        return Ok(());
    }
    fields.support_only_if(
        factor > 1.0,
        "attention_factor",
        "must be 1 unless YaRN's factor is above 1, since MLX ignores it",
    )?;
    rope["attention_factor"] = amplitude.into();
    rope["mscale"] = ((amplitude - 1.0) / (yarn_gain(factor, 1.0) - 1.0)).into();
    rope["mscale_all_dim"] = 0.into();
    Ok(())
}

fn as_mlx_lm_reads(stated: Stated, settings: &mut Settings, model_type: &str, nested: bool) -> Result<Value, Error> {
    let nested_theta = stated.parameters.as_ref().and_then(|table| table.get("rope_theta")).cloned();
    let (table, theta) = match model_type {
        _ if nested => (stated.parameters, nested_theta.clone().or(Some(100_000.0.into()))),
        "qwen3" => (stated.scaling.or(stated.parameters), stated.theta.or(nested_theta.clone())),
        "qwen3_moe" => (None, stated.theta),
        "llama" => (stated.scaling, stated.theta.or(Some(10_000.0.into()))),
        _ => (stated.scaling, stated.theta),
    };
    let theta = theta.ok_or_else(|| Error::field("rope_theta", "is missing, and mlx-lm needs it at the top level"))?;
    if nested_theta.is_some_and(|nested| nested.as_f64() != theta.as_f64()) {
        settings.remarks.push(format!("mlx-lm ignores rope_parameters here, so this build runs with theta {theta}"));
    }
    let mut table = table.unwrap_or_default();
    table.insert("rope_theta".into(), theta);
    let kind = table.shift_remove("type").or(table.get("rope_type").cloned()).unwrap_or("default".into());
    let mut rope = Value::from(table);
    rope["rope_type"] = kind;
    rope["rope_type"] = match Fields::new(&rope).text("rope_type")? {
        "mrope" => "default",
        "deepseek_yarn" | "telechat3-yarn" => "yarn",
        known @ ("default" | "linear" | "proportional" | "llama3" | "yarn" | "dynamic" | "longrope") => known,
        other => return Err(unknown_scaling(other)),
    }
    .into();
    Ok(rope)
}
