//! The model card: a `README.md` for the hub, with its plots.

mod body;
mod fields;
mod marks;

use std::path::Path;

use self::fields::UserFields;
use self::marks::UserText;
use super::manifest::Manifest;
#[cfg(feature = "plots")]
use super::plots;
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::files::{read_text, write_atomically};
use crate::checkpoint::{self, Staging};
use crate::error::At;
use crate::score::Receipt;
use crate::source::front_matter;
use crate::{Error, Result};

pub(crate) const README: &str = "README.md";
const BITS_PLOT: &str = "bits.svg";
const KL_PLOT: &str = "kl.svg";

/// Writes the card of the build in `folder` anew, with the results of a score `receipt` if one is given, and keeps the
/// manifest true. The user's fields, and text outside the card's marks, stay. A result replaces an earlier one on the
/// same reference and tokens. No weights are read, and the manifest's entries for them stay as they are.
///
/// # Errors
/// If the build has no manifest, another run is writing it, the receipt is for other weights, or something of the
/// user's would be lost: an edited plot, or text that cannot be told from ours.
pub fn update_card(folder: &Path, receipt: Option<&Path>) -> Result<Manifest> {
    let _claim = Staging::claim_model(folder)?;
    let mut manifest = Manifest::read(folder)?;
    if let Some(path) = receipt {
        let result = Receipt::read(path)?.measured(path, &manifest.files)?;
        manifest.results.retain(|earlier| {
            earlier.tokens_sha256 != result.tokens_sha256 || earlier.reference.files != result.reference.files
        });
        manifest.results.push(result);
    }
    for (name, contents) in files(&manifest, folder)? {
        let path = folder.join(name);
        match &contents {
            Some(contents) => write_atomically(&path, |out| out.write_all(contents.as_bytes()))?,
            None if is_as_listed(&manifest, name, &read_text(&path).unwrap_or_default()) => {
                std::fs::remove_file(&path).at(&path)?
            }
            None => {}
        }
        manifest.list(name, contents.as_deref());
    }
    write_atomically(&folder.join(MANIFEST_FILE), |out| out.write_all(manifest.text().as_bytes()))?;
    Ok(manifest)
}

/// Adds to a staged build its card, which keeps what the user wrote in that of `folder`, and then its manifest, which
/// must list what is staged so far.
pub(super) fn seal(mut manifest: Manifest, staging: &Staging, folder: &Path) -> Result<()> {
    for (name, contents) in files(&manifest, folder)? {
        manifest.list(name, contents.as_deref());
        match contents {
            Some(contents) => staging.write(name, contents.as_bytes())?,
            None => staging.remove(name)?,
        }
    }
    manifest.list(MANIFEST_FILE, None);
    Ok(staging.write(MANIFEST_FILE, manifest.text().as_bytes())?)
}

/// Finds out before a long job whether [`files`] will be able to keep all that the user put into the card of `folder`.
pub(super) fn check_replaceable(folder: &Path) -> Result<()> {
    let earlier = Earlier::in_folder(folder);
    earlier.check_plot(BITS_PLOT, None)?;
    earlier.check_plot(KL_PLOT, None)?;
    earlier.user_parts().map(drop)
}

/// The card and each plot that there is data for, around what the user wrote in the card of `folder`.
fn files(manifest: &Manifest, folder: &Path) -> Result<[(&'static str, Option<String>); 3]> {
    let [bits, kl] = draw(manifest);
    let earlier = Earlier::in_folder(folder);
    earlier.check_plot(BITS_PLOT, bits.as_deref())?;
    if kl.is_some() {
        earlier.check_plot(KL_PLOT, kl.as_deref())?;
    }
    let (user_fields, user_text) = earlier.user_parts()?;
    let yaml = user_fields.around(fields::of(manifest));
    let text = user_text.around(&body::of(manifest, [bits.is_some(), kl.is_some()]));
    Ok([(README, Some(format!("---\n{yaml}---\n{text}"))), (BITS_PLOT, bits), (KL_PLOT, kl)])
}

#[cfg(not(feature = "plots"))]
fn draw(_: &Manifest) -> [Option<String>; 2] {
    [None, None]
}

/// The bits by layer, and the KL against size if there are figures for it.
#[cfg(feature = "plots")]
fn draw(manifest: &Manifest) -> [Option<String>; 2] {
    let bytes = manifest.report.bytes;
    let mut points = Vec::new();
    for result in &manifest.results {
        points.extend(result.parts.first().map(|(_, whole)| (result.trial.as_str(), bytes, whole.kl)));
    }
    points.extend(manifest.held_back_kl.map(|kl| ("held-back calibration text", bytes, kl)));
    [Some(plots::bits_by_layer(&manifest.report)), plots::kl_by_size(&manifest.frontier, &points)]
}

fn is_as_listed(manifest: &Manifest, name: &str, contents: &str) -> bool {
    let sha256 = checkpoint::sha256(contents.as_bytes());
    manifest.files.iter().any(|file| file.name == name && file.sha256 == sha256)
}

/// A folder before its card is rewritten. Its manifest tells what we wrote there, and so what the user did.
struct Earlier<'a> {
    folder: &'a Path,
    manifest: Option<Manifest>,
}

impl<'a> Earlier<'a> {
    fn in_folder(folder: &'a Path) -> Self {
        Self { folder, manifest: Manifest::read(folder).ok() }
    }

    fn user_parts(&self) -> Result<(UserFields, UserText)> {
        let path = self.folder.join(README);
        let card = if path.exists() { read_text(&path)? } else { String::new() };
        let (yaml, text) = front_matter::split(&card);
        let our_fields = self.manifest.as_ref().map(fields::of);
        let our_text = self
            .manifest
            .as_ref()
            .map(|manifest| body::of(manifest, [BITS_PLOT, KL_PLOT].map(|name| manifest.lists(name))));
        Ok((UserFields::of(yaml, our_fields.as_ref()).at(&path)?, UserText::of(text, our_text.as_deref()).at(&path)?))
    }

    /// Refuses to replace a plot unless it is ours, or equals its `replacement`.
    fn check_plot(&self, name: &str, replacement: Option<&str>) -> Result<()> {
        let path = self.folder.join(name);
        if !path.exists() {
            return Ok(());
        }
        let plot = read_text(&path)?;
        let is_ours = self.manifest.as_ref().is_some_and(|manifest| is_as_listed(manifest, name, &plot));
        if is_ours || replacement == Some(&plot) {
            return Ok(());
        }
        let cause = "it is not as quantloom drew it, and the card needs its name; rename it to keep it, or delete it";
        Err(Error::file(&path, cause))
    }
}
