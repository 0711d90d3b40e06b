"""English word lists: sentiment words, and words that make a sentence unquotable.

The lists are model-written. A word is in PRAISE or FAULTS only if it has that polarity for
nearly any subject. Comparatives are excluded, as their polarity depends on the comparison.
"""

import re

PRAISE = frozenset(
    """absorbing accessible accommodating accurate addictive admirable adorable affecting affordable
    amazing ambitious amiable ample amusing appealing appetizing assured astonishing astounding
    astute atmospheric attentive attractive authentic awesome beautiful beguiling
    believable breathtaking breezy brilliant brisk capable captivating caring charismatic charming
    cheerful chic classy clean clear clever comfortable comforting comfy commanding commendable
    compact compassionate compelling competent comprehensive confident consistent convenient
    convincing cool cosy courteous cozy creamy creative crisp crispy crunchy cute dazzling decadent
    decent deft delectable delicious delightful dependable distinctive divine durable easy effective
    efficient effortless electrifying elegant eloquent enchanting endearing energetic engaging
    engrossing enjoyable enlightening entertaining enthralling ergonomic evocative excellent
    exceptional exciting exhilarating expressive exquisite extraordinary exuberant fab fabulous
    fantastic fascinating fine first-class first-rate flaky flavorful flavourful flawless flexible
    fluffy fragrant fresh friendly fun functional funny generous gentle gifted glorious good
    gorgeous graceful gracious great gripping handsome handy haunting healthy heartfelt heartwarming
    hearty heavenly heavy-duty helpful high-quality hilarious honest hospitable humane humorous
    hypnotic iconic ideal illuminating imaginative immaculate immersive impeccable impressive
    incisive incredible inexpensive infectious informative ingenious innovative insightful inspired
    inspiring intelligent interesting intimate intoxicating intriguing intuitive inventive
    invigorating inviting irresistible joyful joyous juicy knowledgable knowledgeable lean legible
    lightweight likable likeable lively long-lasting lovable lovely luminous luscious lush luxurious
    lyrical magical magnetic magnificent majestic marvellous marvelous masterful memorable
    mesmerizing meticulous modern moist moving neat nice nifty nimble nuanced outstanding peaceful
    perceptive perfect personable persuasive phenomenal playful pleasant pleasing pleasurable
    plentiful plush poetic poignant polished polite portable potent powerful practical precise
    pristine professional profound prompt punchy quaint quiet radiant ravishing readable realistic
    reasonable refined refreshing relatable relaxing reliable remarkable resonant responsive restful
    rewarding rich riveting robust rock-solid roomy rousing rugged safe satisfying savory
    scrumptious seamless secure sensational silky sincere skilled skillful sleek smart smooth snappy
    solid soothing sophisticated soulful spacious sparkling spectacular speedy spellbinding spirited
    splendid spotless stable steady stellar stirring striking strong stunning sturdy stylish sublime
    succulent sumptuous superb superlative supportive suspenseful tasteful tasty taut tender
    terrific thorough thought-provoking thoughtful thrilling tidy timeless timely top-notch touching
    tranquil tremendous unbeatable unforgettable unique uplifting useful user-friendly valuable
    versatile vibrant vivid watchable welcoming well-acted well-appointed well-built well-crafted
    well-designed well-made well-written wholesome winning wise witty wonderful wondrous worthwhile
    yummy""".split()
)
FAULTS = frozenset(
    """abysmal aimless aloof amateurish annoying appalling arrogant atrocious awful awkward bad
    banal bitter bland bloated blurry boring brittle broken buggy bulky burnt careless cheesy chewy
    chintzy cliched clichéd cloying clueless clumsy clunky cluttered condescending confused
    confusing contrived convoluted corny cramped crappy crowded crude cumbersome dated defective
    depressing derivative dingy dirty disappointing disgusting dishonest disjointed dismal
    dismissive disorganized distracting drab dreadful dreary dull dumb dusty embarrassing
    excruciating exhausting exorbitant expensive faulty fiddly filthy finicky flavorless flawed
    flimsy forgettable formulaic fragile frustrating glitchy greasy grimy gross grubby hackneyed
    harsh heavy-handed hideous hollow horrendous horrible horrid humorless idiotic impersonal
    implausible inaccurate inadequate inane inattentive incoherent incompetent inconsistent
    inconvenient indifferent inedible ineffective inept inert insipid insufferable irritating
    joyless juvenile lackluster lacklustre lame laughable lazy leaden lifeless limp listless lousy
    ludicrous lukewarm lumpy maudlin mawkish mediocre melodramatic messy middling mindless miserable
    misguided misleading moldy monotonous moronic muddled muddy muffled mushy musty nasty noisy
    obnoxious offensive oily one-dimensional one-note outdated outrageous overblown overcooked
    overdone overlong overpriced overrated overstuffed overwrought painful pathetic pedestrian
    plodding pointless ponderous poor preachy predictable preposterous pretentious pricey pricy
    repetitive ridiculous rubbery rude run-down rundown sappy scratchy self-indulgent shabby shaky
    shallow shoddy simplistic sloppy sluggish smelly smug snooty soggy soulless spotty stained stale
    stilted stuffy stupid subpar substandard superficial surly tacky tasteless tedious tepid
    terrible tinny tired tiresome trite turgid ugly unacceptable unappealing unbearable unclean
    uncomfortable unconvincing undercooked underdeveloped underwhelming uneven unfocused unfriendly
    unfunny unhelpful unimaginative unimpressive uninspired uninspiring uninteresting uninvolving
    unoriginal unpleasant unprofessional unreliable unremarkable unresponsive unsafe unsatisfying
    unstable unusable unwatchable useless vapid watery weak wobbly worn worthless""".split()
)
APPROVAL = frozenset(
    """love loved loves recommend recommended best favorite favourite finest pleased happy impressed
    thrilled enjoyed masterpiece triumph beautifully nicely perfectly superbly brilliantly
    wonderfully flawlessly conveniently""".split()
)
DISAPPROVAL = frozenset(
    """worst disappointed disappointment garbage junk waste mess fails failure poorly badly cheaply
    clumsily""".split()
)

# These may invert or cancel the polarity of the words above.
NEGATIONS = frozenset(
    """not no never nothing none nor neither hardly barely without cannot lacks lacking lacked lack
    instead unlike compared than far less least t dont doesnt didnt wasnt isnt arent werent cant
    wont couldnt wouldnt shouldnt hasnt havent hadnt aint nobody rarely seldom too""".split()
)
DOUBTS = frozenset(  # hypothetical or reported statements
    """if unless whether until would could should might may maybe perhaps wish hope hoped hoping
    expect expected expecting supposed supposedly want wanted wants need needed needs said says say
    told heard claim claims claimed advertised promised tries trying seeking complain complains
    complained complaining doubt doubted doubtful""".split()
)
CONTRASTS = frozenset("but though although however yet while despite except otherwise".split())
FIRST_PERSON = frozenset(
    """i me my mine myself we us our ours ourselves i'm i've i'd i'll im ive we're we've we'd
    we'll""".split()
)
# Pronouns whose antecedent is outside the sentence.
THIRD_PERSON = frozenset("he she him his her hers he's she's himself herself".split())
# A sentence that starts with one of these depends on the previous sentence, or is a question.
DEPENDENT_OPENERS = frozenset(
    """and or so also plus then because since as which who that that's those both another other
    others their even still again thus therefore first second secondly third thirdly next finally
    lastly besides rather nevertheless anyway along following some such when where why what how is
    are was were do does did can will has have""".split()
)
SWEARING = re.compile(
    r"fuck|shit|bitch|cunt|nigg|fagg|bollock|wank|\b(ass(es|holes?)?|arse\w*|(bad|kick|dumb|jack)ass"
    r"|(god)?damn\w*|bastards?|piss\w*|crap\w*|dicks?|cocks?|twats?|tits|whores?|sluts?|retard\w*"
    r"|hell|wtf|f+ing|fr[ie]+[gck]+in\w*|sucks?|sucked)\b"
)
# Nouns that name no part or quality of anything: "a good idea", "the only problem".
EMPTY_NOUNS = frozenset(
    """addition advice amount anything attempt bet bonus chance choice condition couple course
    decision disaster effort end evening everything example expectations fact failure fan folks
    friend friends guy guys half idea ideas intentions issue issues job level life lots luck man
    mess mistake month months morning move movements news night nights note number option person
    plenty plus point points problem problems question reason reasons rest result results review
    reviewer reviewers reviews sense shape side sign something start state stuff surprise target
    time times touch type use waste week weekend woman world""".split()
)
# Nouns for the item itself. "A great film" is less informative than "a great score".
WHOLE_ITEM = frozenset(
    """book experience film films flick game hotel hotels item movie movies picture place product
    products property restaurant stay visit""".split()
)
