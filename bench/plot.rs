//! Draws ratios to nginx as bars.

use std::fmt::Write;

const LEFT: f64 = 330.0;
const ROW: usize = 28;
const WIDTH: f64 = 760.0;

pub fn svg(ratios: &[(&str, f64)]) -> String {
    let most = ratios.iter().map(|(_, ratio)| *ratio).fold(1.0, f64::max);
    let (unit, height) = ((WIDTH - LEFT - 60.0) / most, (ratios.len() + 3) * ROW);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-weight='bold'>CPU for each delivered event, as a ratio to an nginx reverse proxy</text>\n"
    );
    for (row, (name, ratio)) in [("nginx", 1.0)].iter().chain(ratios).enumerate() {
        let (top, length, colour) =
            (44 + row * ROW, ratio * unit, if row == 0 { "#9aa7b4" } else { "#0e7490" });
        let _ = writeln!(
            svg,
            "<text x='{}' y='{line}' text-anchor='end'>{name}</text>\
             <rect x='{LEFT}' y='{top}' width='{length:.0}' height='20' fill='{colour}'/>\
             <text x='{:.0}' y='{line}'>{ratio:.2}×</text>",
            LEFT - 10.0,
            LEFT + length + 6.0,
            line = top + 15
        );
    }
    svg + "</svg>\n"
}
