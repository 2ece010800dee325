//! A run's losses as a chart of Braille dots.

/// In characters, each of which has two by four dots.
const WIDTH: usize = 60;
const HEIGHT: usize = 8;
const BLANK_BRAILLE: u32 = 0x2800;
/// The bit of each dot of a character, by row and column.
const DOTS: [[u8; 2]; 4] = [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]];
const EVALUATION: char = '●';

type Point = (usize, f64);

/// Steps that share a column of dots are shown as their mean. `None` if there are too few for a line.
pub fn draw(figure: &str, training: &[Point], evaluation: &[Point]) -> Option<String> {
    let steps = || training.iter().chain(evaluation).map(|(step, _)| *step);
    let (first, last) = steps().min().zip(steps().max()).filter(|(first, last)| training.len() > 1 && first < last)?;
    let column =
        |step: usize| ((step - first) as f64 / (last - first) as f64 * (2 * WIDTH - 1) as f64).round() as usize;
    let mean = |run: &[Point]| (column(run[0].0), run.iter().map(|(_, loss)| loss).sum::<f64>() / run.len() as f64);
    let line: Vec<Point> = training.chunk_by(|a, b| column(a.0) == column(b.0)).map(mean).collect();

    let losses = || line.iter().chain(evaluation).map(|(_, loss)| *loss);
    let (low, high) = (losses().fold(f64::INFINITY, f64::min), losses().fold(f64::NEG_INFINITY, f64::max));
    let depth = |loss: f64| if high > low { (high - loss) / (high - low) * (4 * HEIGHT - 1) as f64 } else { 0.0 };
    let mut cells = [[0; WIDTH]; HEIGHT];
    for pair in line.windows(2) {
        let [from, to] = [pair[0], pair[1]].map(|(column, loss)| [column as f64, depth(loss)]);
        let length = (to[0] - from[0]).abs().max((to[1] - from[1]).abs()).ceil();
        for share in (0..=length as usize).map(|dot| dot as f64 / length) {
            let [x, y] = [0, 1].map(|axis| (from[axis] + share * (to[axis] - from[axis])).round() as usize);
            cells[y / 4][x / 2] |= DOTS[y % 4][x % 2];
        }
    }
    let braille = |dots: u8| char::from_u32(BLANK_BRAILLE + u32::from(dots)).filter(|_| dots != 0).unwrap_or(' ');
    let mut cells = cells.map(|row| row.map(braille));
    for (step, loss) in evaluation {
        cells[depth(*loss).round() as usize / 4][column(*step) / 2] = EVALUATION;
    }

    let [top, bottom] = [high, low].map(|loss| format!("{loss:.4}"));
    let margin = top.len().max(bottom.len());
    let legend =
        if evaluation.is_empty() { String::new() } else { format!(", and {EVALUATION} on the evaluation records") };
    let mut chart = format!("{:margin$}  {figure} by step{legend}\n", "");
    for (row, cells) in cells.iter().enumerate() {
        let (label, axis) = match row {
            0 => (top.as_str(), '┤'),
            _ if row == HEIGHT - 1 => (bottom.as_str(), '┤'),
            _ => ("", '│'),
        };
        chart += &format!("{label:>margin$} {axis}{}\n", String::from_iter(cells).trim_end());
    }
    let (rule, room) = ("─".repeat(WIDTH), WIDTH / 2);
    Some(chart + &format!("{0:margin$} └{rule}\n{0:margin$}  {first:<room$}{last:>room$}", ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_falling_loss_runs_from_corner_to_corner_however_many_steps_it_has() {
        for steps in [2, 7, 100_000] {
            let training = Vec::from_iter((1..=steps).map(|step| (step, 3.0 - (step - 1) as f64 / (steps - 1) as f64)));
            let chart = draw("loss", &training, &[(steps, 2.0)]).unwrap();
            let rows: Vec<Vec<char>> = chart.lines().map(|row| row.chars().collect()).collect();
            assert!(rows.len() == HEIGHT + 3 && rows.iter().all(|row| row.len() <= WIDTH + 8), "{chart}");
            assert!(('⠁'..='⣿').contains(&rows[1][8]) && rows[HEIGHT][WIDTH + 7] == EVALUATION, "{chart}");
            assert!(chart.contains("2.0000 ┤") && chart.ends_with(&steps.to_string()), "{chart}");
        }
    }

    #[test]
    fn a_flat_loss_is_a_line_and_one_step_is_none() {
        assert!(draw("loss", &[(1, 0.5), (2, 0.5)], &[]).unwrap().contains(&"⠉".repeat(WIDTH)));
        assert_eq!(draw("loss", &[(1, 0.5)], &[(0, 0.7), (1, 0.4)]), None);
    }
}
