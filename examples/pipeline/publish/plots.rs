//! SVG plots of a plan and of scores.

use std::collections::BTreeSet;
use std::ops::Range;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::arch::Role;
use crate::plan::{FrontierPoint, PlanReport, PlannedTensor};
use crate::printable;

const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(40, 40, 40);
const MARKS: [RGBColor; 5] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Canvas<'a> = DrawingArea<SVGBackend<'a>, plotters::coord::Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

fn svg(size: (i32, i32), draw: impl FnOnce(&Canvas) -> Drawn) -> String {
    let mut text = String::new();
    let canvas = SVGBackend::with_string(&mut text, (size.0 as u32, size.1 as u32)).into_drawing_area();
    canvas
        .fill(&WHITE)
        .and_then(|()| draw(&canvas))
        .and_then(|()| canvas.present())
        .expect("a string takes any drawing");
    drop(canvas);
    text
}

/// From dark blue at 2 bits to pale yellow at 16.
fn shade(bits_per_weight: f64) -> RGBColor {
    const STOPS: [[f64; 3]; 4] = [[37., 52., 148.], [65., 182., 196.], [199., 233., 180.], [255., 255., 217.]];
    let at = (bits_per_weight / 2.0).log2().clamp(0.0, 2.999);
    let [below, above] = [STOPS[at as usize], STOPS[at as usize + 1]];
    let mix = |channel: usize| (below[channel] * (1.0 - at.fract()) + above[channel] * at.fract()) as u8;
    RGBColor(mix(0), mix(1), mix(2))
}

fn write(canvas: &Canvas, text: &str, at: (i32, i32), size: i32, colour: RGBColor, anchor: HPos) -> Drawn {
    canvas.draw_text(text, &(FONT, size).into_font().color(&colour).pos(Pos::new(anchor, VPos::Center)), at)
}

const CELL_WIDTH: i32 = 28;
const CELL_HEIGHT: i32 = 22;
const GRID_LEFT: i32 = 105;
const GRID_TOP: i32 = 36;

/// Draws the bits per weight of `tensors`, if there are any.
fn draw_cell<'a>(
    canvas: &Canvas,
    tensors: impl Iterator<Item = &'a PlannedTensor>,
    across: Range<i32>,
    top: i32,
) -> Drawn {
    let Some(bits) = PlannedTensor::bits_per_weight(tensors) else { return Ok(()) };
    let corners = [(across.start, top), (across.end - 1, top + CELL_HEIGHT - 1)];
    canvas.draw(&Rectangle::new(corners, shade(bits).filled()))?;
    let label = format!("{bits:.*}", usize::from(bits < 10.0));
    let colour = if bits < 3.4 { WHITE } else { INK };
    let centre = ((across.start + across.end) / 2, top + CELL_HEIGHT / 2);
    write(canvas, &label, centre, 13, colour, HPos::Center)
}

/// A grid of the trunk's bits per weight, with a row for each role and a column for each layer.
pub fn bits_by_layer(report: &PlanReport) -> String {
    let trunk = || report.tensors.iter().filter(|tensor| !tensor.mtp);
    let is_used = |role: &&str| trunk().any(|tensor| tensor.role == *role);
    let roles: Vec<_> = Role::ALL.iter().map(|role| role.name()).filter(is_used).collect();
    let layers: BTreeSet<_> = trunk().filter_map(|tensor| tensor.layer).collect();
    let columns: Vec<_> = (GRID_LEFT..).step_by(CELL_WIDTH as usize).zip(layers).collect();
    let right = GRID_LEFT + CELL_WIDTH * columns.len().max(1) as i32;
    let bottom = GRID_TOP + CELL_HEIGHT * roles.len() as i32;
    svg((right.max(420) + 12, bottom + 28), |canvas| {
        write(canvas, "Bits per weight, scales and biases included", (GRID_LEFT, 18), 17, INK, HPos::Left)?;
        write(canvas, "layer", (GRID_LEFT - 8, bottom + 12), 14, INK, HPos::Right)?;
        for (left, layer) in &columns {
            write(canvas, &layer.to_string(), (left + CELL_WIDTH / 2, bottom + 12), 13, INK, HPos::Center)?;
        }
        for (top, &role) in (GRID_TOP..).step_by(CELL_HEIGHT as usize).zip(&roles) {
            write(canvas, role, (GRID_LEFT - 8, top + CELL_HEIGHT / 2), 14, INK, HPos::Right)?;
            let tensors: Vec<_> = trunk().filter(|tensor| tensor.role == role).collect();
            let in_layer = |layer| tensors.iter().copied().filter(move |tensor| tensor.layer == layer);
            for &(left, layer) in &columns {
                draw_cell(canvas, in_layer(Some(layer)), left..left + CELL_WIDTH, top)?;
            }
            // The embedding and the head belong to no layer, and span them all.
            draw_cell(canvas, in_layer(None), GRID_LEFT..right, top)?;
        }
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Point {
    bytes: f64,
    kl: f64,
}

impl Point {
    /// `None` if the logarithmic axis has no place for it.
    fn new(bytes: u64, kl: f64) -> Option<Self> {
        (1e-12..1e6).contains(&kl).then_some(Self { bytes: bytes as f64, kl })
    }
}

/// The points of each name, in the order in which the names first appear.
fn by_name<'a>(measured: &[(&'a str, u64, f64)]) -> Vec<(&'a str, Vec<Point>)> {
    let mut series: Vec<(&str, Vec<Point>)> = Vec::new();
    for &(name, bytes, kl) in measured {
        let Some(point) = Point::new(bytes, kl) else { continue };
        match series.iter_mut().find(|(known, _)| *known == name) {
            Some((_, points)) => points.push(point),
            None => series.push((name, vec![point])),
        }
    }
    series
}

/// The predicted KL along a `frontier`, and `measured` builds as a name, a size and a KL. Points of the same name share
/// a colour. `None` if there is no KL above zero to show on the logarithmic axis.
pub fn kl_by_size(frontier: &[FrontierPoint], measured: &[(&str, u64, f64)]) -> Option<String> {
    let frontier = frontier.iter().filter(|point| point.bpw < 6.6);
    let line: Vec<_> = frontier.filter_map(|point| Point::new(point.bytes, point.cost)).collect();
    let measured = by_name(measured);
    let all = || line.iter().chain(measured.iter().flat_map(|(_, points)| points));
    let smallest = all().map(|point| point.bytes).reduce(f64::min)?;
    let largest = all().map(|point| point.bytes).fold(1.0, f64::max);
    let least = all().map(|point| point.kl).reduce(f64::min)?;
    let most = all().map(|point| point.kl).reduce(f64::max)?;
    let (unit, unit_name) = if largest >= 2e9 { (1e9, "GB") } else { (1e6, "MB") };
    let sizes = 0.93 * smallest / unit..1.05 * largest / unit;
    let place = |point: &Point| (point.bytes / unit, point.kl);
    Some(svg((720, 440), |canvas| {
        let mut chart = ChartBuilder::on(canvas)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(72)
            .build_cartesian_2d(sizes, (least / 1.5..most * 1.5).log_scale())?;
        chart
            .configure_mesh()
            .label_style((FONT, 15))
            .light_line_style(TRANSPARENT)
            .bold_line_style(INK.mix(0.12))
            .y_labels(24)
            .y_label_formatter(&|kl| (*kl as f32).to_string())
            .x_desc(format!("size in {unit_name}"))
            .y_desc("KL from the source, in nats")
            .draw()?;
        if !line.is_empty() {
            let style = shade(2.0).stroke_width(2);
            let series = chart.draw_series(LineSeries::new(line.iter().map(place), style))?;
            series.label("predicted").legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        for ((name, points), colour) in measured.iter().zip(MARKS.into_iter().cycle()) {
            let series = chart.draw_series(points.iter().map(|point| Circle::new(place(point), 5, colour.filled())))?;
            let label: String = printable(name).chars().take(48).collect();
            series.label(label).legend(move |(x, y)| Circle::new((x + 10, y), 5, colour.filled()));
        }
        chart
            .configure_series_labels()
            .label_font((FONT, 15))
            .background_style(WHITE.mix(0.8))
            .position(SeriesLabelPosition::UpperRight)
            .draw()
    }))
}
