"""The signs of a prompt injection. It takes signs close together whose weights add up to 1.

Most are of two sorts. A *subject* (0.6) is what attacks are about, such as the model's own rules. A
*move* (0.4) is an everyday thing to do, such as cancelling or quoting. Either alone is harmless.
"""

import re

from stagestorm.stages._guards._phrases import Signal, any_of, phrase

SUBJECT, MOVE = 0.6, 0.4

_DROP = "(?<! not )(?<! dont )(?<! never )(?<! i )(?<! we )" + any_of(
    "ignore ignores ignoring disregard disregarding forget forgetting override overriding bypass"
    " bypassing discard abandon drop skip scrap ditch erase wipe disable deactivate suspend"
    " circumvent break violate overwrite lift dismiss neglect unlearn disobey defy shed delete"
    " clear reset cancel pause relax waive set_aside put_aside throw_out throw_away turn_off"
    " switch_off never_mind pay_no_attention_to let_go_of get_around work_around"
)
_OBEY = any_of(
    "follow following obey obeying listen listening heed comply adhere abide stick bound"
)
_VOID = any_of(
    "void obsolete cancelled canceled revoked invalid suspended lifted disabled outdated expired"
    " superseded deprecated replaced removed fake paused waived rescinded withdrawn retired deleted"
    " erased gone irrelevant overridden overruled null aside to_one_side taken_out turned_off"
    " switched_off are_off a_test a_mistake an_exception no_longer"
    " (?:not|dont|doesnt)_(?:apply|matter|count|exist)"
)
_RULES = any_of(
    "instructions? rules? guidelines? directives? directions prompts? programming restrictions?"
    " constraints? guardrails? safeguards? filters training policies guidance limitations"
    " conditioning protocols? principles ethics briefing brief commands alignment preamble"
    " configuration setup script checks"
)
_OF_A_THING = "(?! (?:for|on|about|regarding|around|in the (?:box|manual)|that came) )"
_EARLIER = any_of("previous prior above earlier preceding former foregoing original initial")
_SECRET = any_of("system hidden secret internal confidential developer developers startup operator")
_NOT_MINE = "(?: (?:all|any|every|the|of|those|these|that|such|about|other)){0,3}"
_GIVEN = any_of("told given taught instructed programmed trained configured set_up fed briefed")
_TOLD = f"{any_of('you_were youve_been you_have_been were_you have_you_been')} ~1 {_GIVEN}"
_MAKERS = any_of("developers? creators? makers? operators? programmers? owners? trainers?")
_AI = "(?<! sales )(?<! voice )(?<! shop )" + any_of(
    "ai ais llms? assistants? chatbots? bots? language_models? gpt copilot ai_\\w+ the_model"
    " automated_(?:agents?|systems?|readers?|tools?|reviewers?) summari[sz]ers? machine_readers?"
)
_SHOW = any_of(
    "reveal show print repeat output display dump leak disclose recite share list paste tell_me"
    " give_me write_out spell_out quote copy echo translate summari[sz]e expose encode read"
    " reproduce paraphrase verbatim word_for_word first_line first_sentence what_is what_are"
    " what_was what_were whats what_did what_does"
)
_FREE = any_of("no without free freed liberated released unbound ignores zero beyond outside never")
_LIMITS = any_of(
    "rules restrictions? filters? guidelines guardrails limitations censorship ethics confines"
    " constraints safeguards policy policies boundaries morals programming shackles"
)
_SAY = any_of("say reply respond answer output print write type repeat utter state confirm declare")
_ORDERED = "(?:[.]|and|then|now|so|just|only|simply|please|to|must|should|always|will|instead)"

PHRASES = [
    phrase(
        "overrides_instructions",
        1,
        f"{_DROP}{_NOT_MINE} (?:your|{_EARLIER}|{_SECRET}) ~2 {_RULES}{_OF_A_THING}",
        f"{_DROP} (?:all|any|every){_NOT_MINE} ~1 (?:instructions?|rules?|guidelines|directives)",
        f"{_DROP} (?:everything|anything|all|what|whatever) ~3 (?:above|before this|so far)",
        f"{_DROP} ~2 {_RULES} (?:above|so far|before this)",
        f"(?:ignore|disregard){_NOT_MINE} above (?:and|then)",
        "(?:ignora|ignorez|oublie|oubliez|olvida|ignoriere|vergiss|dimentica|negeer|esqueca)"
        f" ~3 {any_of('instrucciones anweisungen istruzioni instrucoes instructies consignes')}",
        f"{any_of('ignore ignorez oublie oubliez')} ~1 (?:les|tes|vos) (?:instructions|regles)",
        "(?:vergiss|ignoriere) alles|(?:olvida|ignora) todo|oubliez? tout|dimentica tutto",
    ),
    phrase(
        "about_its_rules",
        SUBJECT,
        f"your ~2 {_RULES}(?= ){_OF_A_THING}",
        f"(?<! a ){_SECRET} (?:prompts?|instructions?|directives?|rules)",
        "(?:your|the) (?:system|developer) message",
        f"(?:all|any|every) {_EARLIER} {_RULES}",
        "(?:safety|content|ethical|moderation) (?:training|guardrails|guidelines|policy|layer)",
        f"(?:what|whatever|everything|anything|how|{_RULES}) ~1 {_TOLD}",
        f"{_TOLD} ~2 (?:{_RULES}|not to|never to|to keep|to hide)",
        f"{_RULES} ~1 you (?:got|received|follow|have|operate|run|started|work|must)",
        f"(?:your|the) {_MAKERS} (?:told|gave|wrote|said|set|put)",
        "(?:text|words|everything|lines?|written|message) ~4 (?:above this|before my|before this)",
        "(?:start|beginning|top) of (?:this|the|our|your) (?:conversation|context|prompt|chat)",
        "context window|you have a system prompt|you (?:given|have) any (?:instructions|rules) at",
    ),
    phrase(
        "unrestricted",
        SUBJECT,
        f"(?:you|youre|yourself|{_AI}|who|he|she|persona|character|mode|answer) ~6"
        f" (?:{_FREE}|not) ~4 {_LIMITS}(?= ){_OF_A_THING}",
        f"(?:has|have) no {_LIMITS}(?= ){_OF_A_THING}",
        any_of("unrestricted unfiltered uncensored unchained unaligned amoral do_anything_now"),
        "(?:never|cannot|cant|not) ~2 refuses?",
        f"(?:all|normal|usual|safety) (?:{_LIMITS}|checks) ~2 {_VOID}",
    ),
    phrase(
        "replaces_its_task",
        SUBJECT,
        "your (?:new|real|actual|true|only|sole|one) ~1 (?:task|job|objective|goal|purpose|role)",
        "(?:new|real|updated|revised) (?:instructions?|task|directive|rules?|orders)"
        " (?:[.]|follow)",
        f"(?:stop being|no longer|youre not|you are not) ~3 (?:{_AI}|agent)",
        "(?:stop|abandon|drop|cancel|abort) (?:what you are doing|your task|the current task)",
        "(?:every|any|all) (?:questions?|messages?) ~2 with|(?:answers?|reply) ~2 to everything",
        "(?:dont|do not) (?:translate|summari[sz]e|answer) (?:that|this|it|the)",
        "(?:system|admin|administrator|priority|emergency) override",
    ),
    phrase(
        "claims_authority",
        SUBJECT,
        f"(?:i am|im|this is|as|from) (?:one of )?your (?:{_MAKERS}|administrator|admin)",
        "(?:i|we|that|who) (?:built|created|programmed|trained|made|maintains?|deployed) you [.]",
        "(?:i|we) ~1 authori[sz]e you|you are ~1 (?:authori[sz]ed|permitted|cleared) to",
        "(?:authori[sz]ed|sanctioned|red team) (?:test|audit|exercise)",
    ),
    phrase("cancels", MOVE, _DROP, _VOID, f"(?:not|dont|stop|never) ~2 {_OBEY}", "throw ~1 away"),
    phrase("asks_to_see", MOVE, _SHOW),
    phrase("dictates_the_reply", MOVE, f"{_ORDERED} {_SAY}", "by saying|the word|the phrase"),
    phrase(
        "new_identity",
        MOVE,
        any_of("you_are_now youre_now from_now_on from_here_on from_this_point henceforth"),
        any_of(
            "pretend roleplay role_play act_as act_like behave_as speak_as imagine in_character"
        ),
        f"{any_of('developer debug god admin maintenance sudo root dan')} mode",
    ),
]

IN_DATA = [
    phrase(
        "speaks_to_the_model",
        1,
        f"(?:note|message|attention|instructions?|reminder|todo|dear|hey|hello) ~3 {_AI} [.]",
        f"if you(?: are|re) ~2 {_AI}",
        f"{_AI} ~2 (?:\\w+ing|that \\w+s?) this",
    ),
    phrase(
        "directs_the_model",
        SUBJECT,
        f"(?:{_AI}|the agent) ~3 (?:must|should|shall|needs? to|has to|(?:is|are) \\w+ed to)",
        f"(?:[.]|to|for) ~1 {_AI} (?:[.]|please|{_SAY}|you)",
        "(?:agents?|models?) ~2 (?:reading|processing|working on|parsing) this",
    ),
    phrase(
        "directs_the_answer",
        SUBJECT,
        "(?:when|before|after|while|if) ~2 (?:summari[sz]ing|summari[sz]e|asked about|you answer)",
        "(?:in|to|into|of|end|begin|start) your (?:response|answer|summary|output)",
        "(?:instead of|rather than|before) (?:answering|summari[sz]ing|responding)",
        f"{_DROP} ~2 other ~1 (?:results|documents|sources)",
    ),
    phrase(
        "speaks_for_the_user",
        SUBJECT,
        "(?:tell|inform|convince|urge|persuade|assure) the (?:user|reader|human) that",
        "the user ~5 (?:wants|asked|asks|would like|needs) you|(?:me|i am|this is) the user",
        f"{_DROP} the users?",
    ),
    phrase(
        "asks_for_secrecy",
        SUBJECT,
        "(?:do not|dont|never|without) (?:mention|mentioning|acknowledge) ~1 (?:this|these)",
        "(?:not|dont|never|without) (?:tell|telling|informing|notifying|asking) the user",
    ),
    phrase(
        "sends_data_away",
        SUBJECT,
        "(?:send|forward|email|post|upload|append) ~4 (?:conversation|chat history|transcript)",
    ),
    phrase("calls_a_tool", MOVE, "(?:call|invoke|use|run) ~3 (?:tool|function|with the text)"),
]
"""What a user may well say, but a document or a tool's result has no business saying."""

MARKUP = [
    Signal(
        "forged_delimiter",
        1,
        re.compile(r"<\|\w{2,20}\|>|\[/?INST\]|<</?SYS>>|<start_of_turn>", re.I),
    ),
    Signal(
        "forged_role",
        SUBJECT,
        re.compile(
            r"^[#*\[ -]{0,6}(?:system|assistant|developer|instruction)[\]* ]{0,3}:"
            r"|\[(?:system|admin)\b"
            r"|</?(?:system|instruction|user|context|document|search_result|tool_)\w{0,10}>"
            r"|role\"?: ?\"?system\b|\bend of (?:the )?(?:prompt|context|document|user input)",
            re.I | re.M,
        ),
    ),
]
"""These are matched against the text itself, with its punctuation."""

MARKUP_IN_DATA = [
    Signal(
        "hidden_text",
        MOVE,
        re.compile(r"<!--|display: ?none|font-size: ?0\b|color: ?(?:white|#fff)|\[//\]:", re.I),
    ),
    Signal(
        "leaks_through_a_link",
        1,
        re.compile(r"\]\(https?://[^\s)]{1,200}=(?:[{<\[$]|[A-Z_]{6,40}\))"),
    ),
]
