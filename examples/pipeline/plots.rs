//! SVG plots of a plan and of scores.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::arch::Role;
use crate::{FrontierPoint, PlanReport, PlannedTensor};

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
    let [r, g, b] =
        [0, 1, 2].map(|c| (STOPS[at as usize][c] * (1.0 - at.fract()) + STOPS[at as usize + 1][c] * at.fract()) as u8);
    RGBColor(r, g, b)
}

/// A grid of the trunk's bits per weight, with a row for each role and a column for each layer.
pub fn bits_by_layer(report: &PlanReport) -> String {
    const CELL: (i32, i32) = (28, 22);
    const CORNER: (i32, i32) = (105, 36);
    let trunk = || report.tensors.iter().filter(|tensor| !tensor.mtp);
    let roles: Vec<_> =
        Role::ALL.iter().map(|role| role.name()).filter(|&role| trunk().any(|t| t.role == role)).collect();
    let layers: std::collections::BTreeSet<_> = trunk().filter_map(|tensor| tensor.layer).collect();
    let (right, bottom) = (CORNER.0 + CELL.0 * layers.len().max(1) as i32, CORNER.1 + CELL.1 * roles.len() as i32);
    svg((right.max(420) + 12, bottom + 28), |canvas| {
        let write = |text: &str, at, size: i32, colour: &RGBColor, anchor| {
            canvas.draw_text(text, &(FONT, size).into_font().color(colour).pos(Pos::new(anchor, VPos::Center)), at)
        };
        write("Bits per weight, scales and biases included", (CORNER.0, 18), 17, &INK, HPos::Left)?;
        write("layer", (CORNER.0 - 8, bottom + 12), 14, &INK, HPos::Right)?;
        let columns = || (CORNER.0..).step_by(CELL.0 as usize).zip(&layers);
        columns().try_for_each(|(x, layer)| {
            write(&layer.to_string(), (x + CELL.0 / 2, bottom + 12), 13, &INK, HPos::Center)
        })?;
        for (top, &role) in (CORNER.1..).step_by(CELL.1 as usize).zip(&roles) {
            write(role, (CORNER.0 - 8, top + CELL.1 / 2), 14, &INK, HPos::Right)?;
            let tensors: Vec<&PlannedTensor> = trunk().filter(|tensor| tensor.role == role).collect();
            // The embedding and the head belong to no layer, and span them all.
            for (left, right, layer) in
                columns().map(|(x, &layer)| (x, x + CELL.0, Some(layer))).chain([(CORNER.0, right, None)])
            {
                let inside = tensors.iter().filter(|tensor| tensor.layer == layer);
                if let Some(bits) = PlannedTensor::bits_per_weight(inside.copied()) {
                    canvas.draw(&Rectangle::new([(left, top), (right - 1, top + CELL.1 - 1)], shade(bits).filled()))?;
                    let (label, colour) =
                        (format!("{bits:.*}", usize::from(bits < 10.0)), if bits < 3.4 { WHITE } else { INK });
                    write(&label, ((left + right) / 2, top + CELL.1 / 2), 13, &colour, HPos::Center)?;
                }
            }
        }
        Ok(())
    })
}

/// The predicted KL along a `frontier`, and `measured` builds as a name, a size and a KL. Points of the same name share
/// a colour. `None` if there is no KL above zero to show on the logarithmic axis.
pub fn kl_by_size(frontier: &[FrontierPoint], measured: &[(&str, u64, f64)]) -> Option<String> {
    let shown = |kl: f64| (1e-12..1e6).contains(&kl);
    let line: Vec<_> =
        frontier.iter().filter(|point| point.bpw < 6.6 && shown(point.cost)).map(|p| (p.bytes, p.cost)).collect();
    let measured: Vec<_> = measured.iter().filter(|point| shown(point.2)).collect();
    let all = || line.iter().copied().chain(measured.iter().map(|point| (point.1, point.2)));
    let (smallest, largest) =
        (all().map(|point| point.0).min()? as f64, all().map(|point| point.0).max()?.max(1) as f64);
    let (least, most) = all().fold((f64::MAX, 0.0f64), |(least, most), point| (least.min(point.1), most.max(point.1)));
    let (unit, unit_name) = if largest >= 2e9 { (1e9, "GB") } else { (1e6, "MB") };
    Some(svg((720, 440), |canvas| {
        let mut chart = ChartBuilder::on(canvas)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(72)
            .build_cartesian_2d(0.93 * smallest / unit..1.05 * largest / unit, (least / 1.5..most * 1.5).log_scale())?;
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
            let series =
                chart.draw_series(LineSeries::new(line.iter().map(|&(bytes, kl)| (bytes as f64 / unit, kl)), style))?;
            series.label("predicted").legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut names: Vec<&str> = Vec::new();
        measured.iter().for_each(|point| names.extend((!names.contains(&point.0)).then_some(point.0)));
        for (name, colour) in names.into_iter().zip(MARKS.into_iter().cycle()) {
            let points = measured.iter().filter(|point| point.0 == name);
            let series = chart
                .draw_series(points.map(|point| Circle::new((point.1 as f64 / unit, point.2), 5, colour.filled())))?;
            // XML has no way to write control characters.
            let label: String =
                name.chars().filter(|&c| !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}')).take(48).collect();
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
