"""What a column's name, or its description in a JSON sidecar, suggests that it holds.

A name is only the first guess. A column that nothing here matches is `UNKNOWN`, and is judged by its values.

Each pattern matches whole words in lower case, so that `ICV_mm3`, `icv.mm3` and `IcvMm3` are alike.
"""

import re
from enum import StrEnum
from functools import lru_cache

from bids_cad.design_matrix import is_age


class Kind(StrEnum):
    """Each value completes the sentence "By its name, it is ..."."""

    ID = "an identifier or a counter"
    TIME = "a date or a time"
    FAMILY = "a family identifier"
    SITE = "a site or a scanner"
    AGE = "the age"
    SEX = "the sex"
    HEAD_SIZE = "the head size"
    HEAD_SCALE = "a function of the head size"
    HEAD_RATIO = "a ratio to the head size"
    ACQUISITION = "a property of the acquisition or the processing"
    QUALITY = "a measure of image quality"
    CLINICAL = "a clinical variable"
    SCORE = "a score"
    DEMOGRAPHIC = "a demographic variable"
    ANATOMY = "a brain measure"
    MEASURE = "a measurement"
    UNKNOWN = "not recognized"


def _compile_words(words: str) -> re.Pattern[str]:
    """Compile the space-separated patterns `words`, in which `*` is any letters and `_` an optional space."""
    patterns = (word.replace("*", "[a-z]*").replace("_", " ?") for word in words.split())
    return re.compile(rf"\b(?:{'|'.join(patterns)})\b")


FAMILY = _compile_words(
    """famil(y|ies) fam fam_id family_id fid pedigree kinship household sibship sibling_(id|group|pair)
    twin_(id|pair) pair_id (mother|father|parent)_id"""
)
NOT_FAMILY = _compile_words("history hist hx income size members? risk support type status environment ses")
SITE_NOUNS = ("site", "centre", "center", "institution", "hospital", "scanner", "serial", "station")
SITE = _compile_words(" ".join(f"{noun}s? {noun}(id|name|code|num)" for noun in SITE_NOUNS))
SITE_QUALIFIERS = _compile_words(
    r"id name code num* no l mri? scan* imaging acq* study recruit* device info label \d+"
)
SEX = _compile_words("sex (pt)?gender")
SEX_QUALIFIERS = _compile_words("at birth assigned biological participant subject pt demo code v \\d+ m f")
HEAD_SIZE = _compile_words(
    r"""(e|s|sb)?_tiv (e|t|dl)?_icv (estimatedtotal|total)?intra_cranial* head_(size|vol*) st_10_cv
    muse.{0,8}702"""
)
HEAD_SCALE = _compile_words("asf atlas_scaling_factor v_scaling")
RATIO = _compile_words("to per over ratio norm* adj* corrected pct percent* frac* div*")
NOT_SCAN_AGE = _compile_words(
    """*onset* diagnos* dx death first symptom* surgery op mother* father* maternal paternal parent*
    gestation* brain* predicted gap bone mental equivalent sq squared menarche menopause quit start* group
    cat* range"""
)
SCANNER = _compile_words(
    r"""manufacturer* vendor (magnetic_)?field_strength fldstreng tesla coil software_versions? sequence
    protocol_name (repetition|echo|inversion)_time flip_angle slice_thickness voxel_(size|dim*) resolution
    acq rec machine device* magnet mri_info* fs_version freesurfer_version pipeline"""
)
# What a sidecar says about the program that wrote it does not describe the image.
CONVERSION = _compile_words("conversion* dcm*")
QUALITY = _compile_words(
    r"""*qc qa quality euler* (lh|rh)?surface_holes holes avg_en snr[a-z]? cnr cjv efc fber fwhm qi_\d
    inu wm_2_max rpve iqr ncr icr motion (mean|num|perc)_fd fd_(mean|num|perc) framewise dvars ghost*
    artifacts? artefacts? mriqc noise"""
)
# Words that outweigh an anatomical one, as in "Frontal Assessment Battery".
ASSESSMENT = _compile_words(
    """assessment battery questionnaire inventory symptom* severity diagnos* dx medicat* meds medload
    treatment therapy dose dosage drugs? duration *onset* disease illness dementia outcome tumou?r history
    brain_age"""
)
ANATOMY = _compile_words(
    r"""[lr]?(hipp|amyg|thal|caud|accumb|lat_vent)* [lr](put|pal) putamen pallid* striat* ventric*
    cerebe?[lr]* cortex cortical ctx subcort* brain* whole_brain n?wbv bpf gr[ae]y white_(matter|surf*)
    [gw]m[vh]? (hypo|hyper)intensit* supra_tentorial* mask_vol callos* cc_(anterior|posterior|central|mid)
    chiasm choroid vessel ventral_dc gyr* sulc*
    *(frontal|parietal|temporal|occipital|cingulate|central|cuneus|rhinal)* mid_temp fusiform lingual
    insula* pericalcarine supramarginal bankssts pars* subiculum aparc aseg thick* surf_area surf_?avg
    st_\d+_(sv|cv|sa|ta|ts|hs) muse smri"""
)
CLINICAL = _compile_words(
    """*mmse* moca* cdr* cdglobal adas* faq* ravlt* ldeltot* limmtot* digitscor trabscor m?_pacc* ecog* npi*
    gds* gdtotal [mn]?updrs* hoehn edss* panss* bprs saps sans hamd hdrs madrs bdi* phq stai ymrs gaf ados*
    adi srs scq aq vineland wisc wais wasi cbcl [fvp]?iq fsiq dsm* icd apoe* abeta* p?tau amyloid fdg pib
    av_45 fbb cog* memory mem executive fluency trails? recall anxiety depress* psycho* impair* clinical
    comorbid* grip pegboard converter"""
)
WHOLE_CLINICAL = re.compile("group|label|class|target|status|stage|patient|case")
SCORE = _compile_words("scores? scale rating test")
DEMOGRAPHIC = _compile_words(
    """(pt)?educ* edu school* hand handed* laterality race ptraccat ethnic* ptethcat socio* ses income
    marital ptmarry occup* employ* height weight bmi smok* alcohol zygosity"""
)
ID = _compile_words(
    r"""u?id (g|image|loni|series|study|instance)uid (r|pt|mr|subj*|sub|record|scan|image|nacc|e)id subject*
    participant unnamed ses session* visit* viscode* run wave timepoint row record* accession order seq"""
)
WHOLE_ID = re.compile(r"no|nr|n|num|number|index|idx|sub|subj|")
TIME = _compile_words(r"*date *times? *stamp (day|week|month|year)s? delay dob")
MEASURE = _compile_words(
    """vol* area curv* roi region parcel left right lh rh l r csf fa md suvr feat* emb* latent lesion*"""
)
KEYWORD_RULES = (
    (HEAD_SCALE, Kind.HEAD_SCALE),
    (QUALITY, Kind.QUALITY),
    (SCANNER, Kind.ACQUISITION),
    (ASSESSMENT, Kind.CLINICAL),
    (SITE, Kind.ACQUISITION),
    (ANATOMY, Kind.ANATOMY),
    (CLINICAL, Kind.CLINICAL),
    (DEMOGRAPHIC, Kind.DEMOGRAPHIC),
    (SEX, Kind.DEMOGRAPHIC),
    (SCORE, Kind.SCORE),
    (ID, Kind.ID),
    (TIME, Kind.TIME),
    (MEASURE, Kind.MEASURE),
)
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
DIGITS = re.compile(r"\d+")


def split_words(name: str) -> str:
    """Return the words of `name` in lower case, split at punctuation, digits and capitals."""
    return " ".join(WORD.findall(name)).lower()


def classify_name(name: str) -> Kind:
    """Return what a column called `name` probably holds."""
    # Only these numbers have a meaning, so the columns of a numbered series share one cache entry.
    name = DIGITS.sub(lambda run: run[0] if run[0] in ("2", "10", "45", "702") else "1", name)
    kind = _classify_name(name)
    # Capitals need not begin a word, as in MMSEtotal.
    return _classify_name(name.lower()) if kind is Kind.UNKNOWN else kind


@lru_cache(maxsize=4096)
def _classify_name(name: str) -> Kind:
    words = split_words(name)
    if words == "m f" or _has_only_words(words, SEX, SEX_QUALIFIERS):
        return Kind.SEX
    if _has_only_words(words, SITE, SITE_QUALIFIERS):
        return Kind.SITE
    if is_age(name):
        return Kind.CLINICAL if NOT_SCAN_AGE.search(re.sub(r"ses \w+ ?\d*", "", words)) else Kind.AGE
    if HEAD_SIZE.search(words):
        other_words = re.sub(r"\b(brain|smri|aseg|muse)\b", "", HEAD_SIZE.sub("", words))
        return Kind.HEAD_RATIO if RATIO.search(other_words) or ANATOMY.search(other_words) else Kind.HEAD_SIZE
    if FAMILY.search(words):
        return Kind.CLINICAL if NOT_FAMILY.search(words) else Kind.FAMILY
    if WHOLE_CLINICAL.fullmatch(words):
        return Kind.CLINICAL
    if name and WHOLE_ID.fullmatch(words) and name.isascii():
        return Kind.ID
    return _match_keywords(words)


def classify_description(description: str) -> Kind:
    """Return what a column probably holds, from the `description` in its JSON sidecar."""
    words = split_words(description)
    # The subject of a description comes first: "Age of the participant at the clinical visit".
    subject = re.split(r" (?:of|at|in|where|used|as|for|on|from) ", words.removeprefix("the "))[0]
    subject = re.sub(r"\b(participant|subject|patient)s?( s)? ", "", subject)
    kind = classify_name(subject)
    if kind is Kind.AGE and NOT_SCAN_AGE.search(words):
        return Kind.CLINICAL
    if kind in (Kind.UNKNOWN, Kind.MEASURE, Kind.ID, Kind.TIME):
        kind = _match_keywords(words)
        return Kind.UNKNOWN if kind in (Kind.ID, Kind.TIME) else kind
    return kind


def get_site_rank(name: str) -> int:
    """Return a sort key for the site column `name`: a site comes before its scanners."""
    return next((rank for rank, noun in enumerate(SITE_NOUNS) if noun in name.casefold()), len(SITE_NOUNS))


def _has_only_words(words: str, keywords: re.Pattern[str], qualifiers: re.Pattern[str]) -> bool:
    return bool(keywords.search(words)) and not qualifiers.sub("", keywords.sub("", words)).strip()


def _match_keywords(words: str) -> Kind:
    if CONVERSION.search(words):
        return Kind.UNKNOWN
    return next((kind for pattern, kind in KEYWORD_RULES if pattern.search(words)), Kind.UNKNOWN)
