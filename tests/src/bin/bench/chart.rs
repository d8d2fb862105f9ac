//! The ratios as bars on a logarithmic scale, with a mark at each target.

use crate::line::Line;

const WIDTH: f64 = 860.0;
const ROW: f64 = 19.0;
/// The bars' area.
const LEFT: f64 = 410.0;
const RIGHT: f64 = WIDTH - 60.0;
const TICKS: [f64; 10] = [0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0];
const LEGEND: &str = "Times as fast as the other, on a logarithmic scale. A black mark is the target.";

fn x(ratio: f64) -> f64 {
    let (least, most) = (TICKS[0], TICKS[TICKS.len() - 1]);
    LEFT + (RIGHT - LEFT) * (ratio.clamp(least, most) / least).ln() / (most / least).ln()
}

fn factor(cell: &str) -> Option<f64> {
    cell.strip_suffix('×')?.parse().ok()
}

fn text(x: f64, y: f64, attributes: &str, text: &str) -> String {
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" {attributes}>{text}</text>\n")
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, fill: &str) -> String {
    format!("<rect x=\"{x:.1}\" y=\"{y:.0}\" width=\"{width:.1}\" height=\"{height:.0}\" fill=\"{fill}\"/>\n")
}

fn bar(line: &Line, top: f64) -> String {
    let rival = line.rival.split_once(", ").map(|(_, transport)| format!(", against {transport}")).unwrap_or_default();
    let label = format!("{}, {}{rival}", line.case.replace('`', ""), line.place);
    let mut svg = text(LEFT - 10.0, top + 13.0, "text-anchor=\"end\"", &label);
    let Some(ratio) = factor(&line.ratio) else { return svg + &text(x(1.0) + 6.0, top + 13.0, "", &line.verdict) };

    let (from, to, target) = (x(ratio.min(1.0)), x(ratio.max(1.0)), factor(&line.target));
    let colour = if line.place == "one host" { "#2a6fbb" } else { "#e08a2e" };
    svg += &rectangle(from, top + 3.0, to - from, ROW - 6.0, colour);
    svg.extend(target.map(|target| rectangle(x(target) - 1.0, top + 1.0, 2.0, ROW - 2.0, "#000")));
    svg + &text(to.max(x(target.unwrap_or(1.0))) + 6.0, top + 13.0, "", &line.ratio)
}

pub fn draw(panels: &[(&str, Vec<Line>)]) -> String {
    let (mut body, mut y) = (String::new(), 0.0);
    for (title, lines) in panels.iter().filter(|(_, lines)| !lines.is_empty()) {
        y += 1.5 * ROW;
        body += &text(12.0, y, "font-weight=\"bold\" font-size=\"14\"", title);
        for tick in TICKS {
            let colour = if tick == 1.0 { "#777" } else { "#e4e4e4" };
            body += &text(x(tick), y, "text-anchor=\"middle\" fill=\"#555\"", &format!("{tick}×"));
            body += &rectangle(x(tick) - 0.5, y + 6.0, 1.0, ROW * lines.len() as f64, colour);
        }
        y += 6.0;
        for line in lines {
            body += &bar(line, y);
            y += ROW;
        }
    }
    body += &text(WIDTH - 12.0, y + ROW, "text-anchor=\"end\" fill=\"#555\"", LEGEND);
    let height = y + 1.6 * ROW;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height:.0}\" width=\"{WIDTH}\" \
         font-family=\"sans-serif\" font-size=\"12\">\n{}{body}</svg>\n",
        rectangle(0.0, 0.0, WIDTH, height, "#fff")
    )
}
