//! Reads a SentencePiece model: the fields of `sentencepiece_model.proto` that decide how text is cut.

/// The numbers of `SentencePiece.Type`.
pub const NORMAL: u64 = 1;
pub const CONTROL: u64 = 3;
pub const USER_DEFINED: u64 = 4;
/// The numbers of `TrainerSpec.ModelType`.
pub const UNIGRAM: u64 = 1;
pub const BPE: u64 = 2;

pub struct Piece {
    pub text: String,
    pub score: f32,
    pub kind: u64,
}

pub struct Model<'a> {
    pub pieces: Vec<Piece>,
    pub algorithm: u64,
    pub byte_fallback: bool,
    /// Each is negative if the model has no such piece.
    pub unknown_id: i64,
    pub bos_id: i64,
    pub eos_id: i64,
    pub charsmap: &'a [u8],
    pub add_dummy_prefix: bool,
    pub remove_extra_whitespaces: bool,
    pub escape_whitespaces: bool,
}

#[derive(Clone, Copy)]
enum Field<'a> {
    Number(u64),
    /// A string, a message, or a number of fixed size.
    Bytes(&'a [u8]),
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = 1 + bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some(bytes.split_off(..len)?.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

/// A message's fields, each with its number.
fn fields(mut bytes: &[u8]) -> Option<Vec<(u64, Field<'_>)>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let tag = varint(&mut bytes)?;
        let field = match tag & 7 {
            0 => Field::Number(varint(&mut bytes)?),
            1 => Field::Bytes(bytes.split_off(..8)?),
            2 => {
                let len = varint(&mut bytes)?.try_into().ok()?;
                Field::Bytes(bytes.split_off(..len)?)
            }
            5 => Field::Bytes(bytes.split_off(..4)?),
            _ => return None,
        };
        fields.push((tag >> 3, field));
    }
    Some(fields)
}

fn piece(bytes: &[u8]) -> Option<Piece> {
    let mut piece = Piece { text: String::new(), score: 0.0, kind: NORMAL };
    for field in fields(bytes)? {
        match field {
            (1, Field::Bytes(text)) => piece.text = String::from_utf8(text.to_vec()).ok()?,
            (2, Field::Bytes(score)) => piece.score = f32::from_le_bytes(score.try_into().ok()?),
            (3, Field::Number(kind)) => piece.kind = kind,
            _ => {}
        }
    }
    (!piece.text.is_empty() && piece.score.is_finite()).then_some(piece)
}

impl<'a> Model<'a> {
    /// `None` if the bytes are not a whole model. The settings follow the pieces, so a file that is cut lacks them.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let top = fields(bytes)?;
        let messages = |wanted: u64| {
            top.iter().filter_map(move |field| match *field {
                (number, Field::Bytes(message)) if number == wanted => Some(message),
                _ => None,
            })
        };
        let (trainer, normalizer) = (fields(messages(2).next()?)?, fields(messages(3).next()?)?);
        let find = |fields: &[(u64, Field<'a>)], wanted| fields.iter().rfind(|field| field.0 == wanted).map(|it| it.1);
        let number =
            |fields, wanted, default| if let Some(Field::Number(it)) = find(fields, wanted) { it } else { default };
        Some(Self {
            pieces: messages(1).map(piece).collect::<Option<_>>()?,
            algorithm: number(&trainer, 3, UNIGRAM),
            byte_fallback: number(&trainer, 35, 0) != 0,
            unknown_id: number(&trainer, 40, 0) as i64,
            bos_id: number(&trainer, 41, 1) as i64,
            eos_id: number(&trainer, 42, 2) as i64,
            charsmap: if let Some(Field::Bytes(map)) = find(&normalizer, 2) { map } else { &[] },
            add_dummy_prefix: number(&normalizer, 3, 1) != 0,
            remove_extra_whitespaces: number(&normalizer, 4, 1) != 0,
            escape_whitespaces: number(&normalizer, 5, 1) != 0,
        })
    }

    pub fn text(&self, id: i64) -> Option<&str> {
        Some(&self.pieces.get(usize::try_from(id).ok()?)?.text)
    }
}
