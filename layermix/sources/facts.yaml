# The quick-start set, written and labelled by a language model.
# Each line is two facts, `subject = answer`. Their answers are swapped to make the wrong rows, so
# neither answer may be true of the other subject.

capital:
  question: What is the capital of {subject}?
  answer: The capital of {subject} is {answer}
  pairs:
    - France = Paris | Japan = Tokyo
    - Italy = Rome | China = Beijing
    - Germany = Berlin | Egypt = Cairo
    - Spain = Madrid | Thailand = Bangkok
    - Russia = Moscow | Peru = Lima
    - England = London | South Korea = Seoul
    - Greece = Athens | Cuba = Havana
    - Portugal = Lisbon | Kenya = Nairobi
    - Ireland = Dublin | Iran = Tehran
    - Austria = Vienna | Iraq = Baghdad
    - Poland = Warsaw | Canada = Ottawa
    - Norway = Oslo | Argentina = Buenos Aires
    - Sweden = Stockholm | the Philippines = Manila
    - Denmark = Copenhagen | Afghanistan = Kabul
    - Finland = Helsinki | Chile = Santiago
    - Hungary = Budapest | Vietnam = Hanoi
    - Belgium = Brussels | India = New Delhi
    - the Netherlands = Amsterdam | Syria = Damascus
    - Scotland = Edinburgh | Nepal = Kathmandu
    - the Czech Republic = Prague | Australia = Canberra
    - Ukraine = Kyiv | Venezuela = Caracas
    - Romania = Bucharest | Lebanon = Beirut
    - Bulgaria = Sofia | Saudi Arabia = Riyadh
    - Serbia = Belgrade | Ethiopia = Addis Ababa
    - Iceland = Reykjavik | Pakistan = Islamabad
    - Turkey = Ankara | New Zealand = Wellington
    - Wales = Cardiff | Bangladesh = Dhaka
    - Croatia = Zagreb | Colombia = Bogota
    - Switzerland = Bern | Malaysia = Kuala Lumpur
    - Ghana = Accra | North Korea = Pyongyang
    - Jamaica = Kingston | Jordan = Amman
    - Uganda = Kampala | Ecuador = Quito
    - Estonia = Tallinn | Cambodia = Phnom Penh
    - Latvia = Riga | Nigeria = Abuja
    - Libya = Tripoli | Uruguay = Montevideo

city:
  question: In which country is {subject}?
  answer: The city of {subject} is in {answer}
  pairs:
    - Munich = Germany | Osaka = Japan
    - Barcelona = Spain | Shanghai = China
    - Milan = Italy | Mumbai = India
    - Lyon = France | Sydney = Australia
    - Toronto = Canada | Istanbul = Turkey
    - Rio de Janeiro = Brazil | Manchester = England
    - Kyoto = Japan | Venice = Italy
    - Hamburg = Germany | Melbourne = Australia
    - Vancouver = Canada | Naples = Italy
    - Marseille = France | Kolkata = India
    - Seville = Spain | Auckland = New Zealand
    - Zurich = Switzerland | Cape Town = South Africa
    - Rotterdam = the Netherlands | Lagos = Nigeria
    - Krakow = Poland | Karachi = Pakistan
    - Porto = Portugal | Busan = South Korea
    - Glasgow = Scotland | Casablanca = Morocco
    - Florence = Italy | Montreal = Canada
    - Frankfurt = Germany | Sao Paulo = Brazil
    - Liverpool = England | Guangzhou = China
    - Geneva = Switzerland | Chennai = India
    - Salzburg = Austria | Johannesburg = South Africa
    - Antwerp = Belgium | Hiroshima = Japan
    - Bordeaux = France | Cancun = Mexico
    - Cork = Ireland | Luxor = Egypt
    - Gothenburg = Sweden | Mecca = Saudi Arabia
    - Bergen = Norway | Mombasa = Kenya
    - Novosibirsk = Russia | Brisbane = Australia
    - Thessaloniki = Greece | Shenzhen = China
    - Cologne = Germany | Cusco = Peru
    - Turin = Italy | Lahore = Pakistan

state:
  question: In which US state is {subject}?
  answer: The city of {subject} is in {answer}
  pairs:
    - Los Angeles = California | Boston = Massachusetts
    - Houston = Texas | Chicago = Illinois
    - Miami = Florida | Seattle = Washington
    - Denver = Colorado | Atlanta = Georgia
    - Detroit = Michigan | Phoenix = Arizona
    - Las Vegas = Nevada | Philadelphia = Pennsylvania
    - Nashville = Tennessee | Honolulu = Hawaii
    - New Orleans = Louisiana | Minneapolis = Minnesota
    - Baltimore = Maryland | Salt Lake City = Utah
    - Dallas = Texas | Cleveland = Ohio
    - San Francisco = California | Milwaukee = Wisconsin
    - Orlando = Florida | Anchorage = Alaska
    - Pittsburgh = Pennsylvania | San Diego = California
    - Louisville = Kentucky | Albuquerque = New Mexico
    - Omaha = Nebraska | Tampa = Florida
    - Cincinnati = Ohio | Tucson = Arizona
    - Memphis = Tennessee | Boise = Idaho
    - Tulsa = Oklahoma | Sacramento = California

language:
  question: What is the main language of {subject}?
  answer: The main language of {subject} is {answer}
  pairs:
    - Brazil = Portuguese | Egypt = Arabic
    - Mexico = Spanish | Austria = German
    - Australia = English | China = Mandarin
    - Iran = Persian | Argentina = Spanish
    - the Netherlands = Dutch | Saudi Arabia = Arabic
    - Israel = Hebrew | Colombia = Spanish
    - France = French | Japan = Japanese
    - Italy = Italian | South Korea = Korean
    - Germany = German | Thailand = Thai
    - Russia = Russian | Chile = Spanish
    - Greece = Greek | Vietnam = Vietnamese
    - Poland = Polish | Iraq = Arabic
    - Sweden = Swedish | Cuba = Spanish
    - Turkey = Turkish | New Zealand = English
    - Bangladesh = Bengali | Denmark = Danish
    - Finland = Finnish | Peru = Spanish
    - Hungary = Hungarian | Jordan = Arabic
    - Norway = Norwegian | Cambodia = Khmer

continent:
  question: On which continent is {subject}?
  answer: "{subject} is a country in {answer}"
  pairs:
    - Kenya = Africa | Germany = Europe
    - Japan = Asia | Brazil = South America
    - Nigeria = Africa | Thailand = Asia
    - Italy = Europe | Canada = North America
    - Peru = South America | Ghana = Africa
    - India = Asia | Poland = Europe
    - Argentina = South America | Sweden = Europe
    - China = Asia | Ethiopia = Africa
    - Mexico = North America | Vietnam = Asia
    - Tanzania = Africa | Chile = South America
    - Norway = Europe | Nepal = Asia
    - Uganda = Africa | Belgium = Europe
    - Bolivia = South America | Mongolia = Asia
    - Austria = Europe | Zimbabwe = Africa
    - Colombia = South America | Hungary = Europe
    - Senegal = Africa | Cambodia = Asia
    - Denmark = Europe | Pakistan = Asia
    - Zambia = Africa | Ecuador = South America

landmark:
  question: Where is {subject}?
  answer: You can find {subject} in {answer}
  pairs:
    - the Eiffel Tower = Paris | the Statue of Liberty = New York
    - the Colosseum = Rome | Big Ben = London
    - the Taj Mahal = India | the Great Wall = China
    - the Great Pyramid of Giza = Egypt | Machu Picchu = Peru
    - the Kremlin = Moscow | the Acropolis = Athens
    - the Golden Gate Bridge = San Francisco | the Brandenburg Gate = Berlin
    - Mount Fuji = Japan | Stonehenge = England
    - the Louvre = Paris | the Forbidden City = Beijing
    - the Grand Canyon = Arizona | Mount Kilimanjaro = Tanzania
    - the Great Barrier Reef = Australia | Loch Ness = Scotland
    - Buckingham Palace = London | the Burj Khalifa = Dubai
    - Angkor Wat = Cambodia | Chichen Itza = Mexico
    - the Sagrada Familia = Barcelona | the Hagia Sophia = Istanbul
    - Mount Vesuvius = Italy | Uluru = Australia
    - the Empire State Building = New York | the Trevi Fountain = Rome
    - Yosemite National Park = California | the Alhambra = Spain

author:
  question: Who wrote {subject}?
  answer: "{subject} was written by {answer}"
  pairs:
    - Hamlet = William Shakespeare | Pride and Prejudice = Jane Austen
    - Oliver Twist = Charles Dickens | The Odyssey = Homer
    - War and Peace = Leo Tolstoy | Animal Farm = George Orwell
    - The Hobbit = J. R. R. Tolkien | Moby-Dick = Herman Melville
    - Frankenstein = Mary Shelley | The Great Gatsby = F. Scott Fitzgerald
    - The Adventures of Tom Sawyer = Mark Twain | The Republic = Plato
    - On the Origin of Species = Charles Darwin | Harry Potter = J. K. Rowling
    - To Kill a Mockingbird = Harper Lee | Macbeth = William Shakespeare
    - The Divine Comedy = Dante | The Old Man and the Sea = Ernest Hemingway
    - Don Quixote = Cervantes | The Raven = Edgar Allan Poe
    - Paradise Lost = John Milton | Alice in Wonderland = Lewis Carroll
    - Das Kapital = Karl Marx | The Canterbury Tales = Geoffrey Chaucer
    - The Wealth of Nations = Adam Smith | Dracula = Bram Stoker
    - Of Mice and Men = John Steinbeck | The Aeneid = Virgil
    - The Metamorphosis = Franz Kafka | A Christmas Carol = Charles Dickens
    - The Cat in the Hat = Dr. Seuss | Mrs Dalloway = Virginia Woolf

profession:
  question: What was {subject} known as?
  answer: "{subject} was a famous {answer}"
  pairs:
    - Mozart = composer | Albert Einstein = physicist
    - Pablo Picasso = painter | Charles Darwin = naturalist
    - Socrates = philosopher | Elvis Presley = singer
    - Beethoven = composer | Vincent van Gogh = painter
    - William Shakespeare = playwright | Marie Curie = scientist
    - Christopher Columbus = explorer | Jane Austen = novelist
    - Thomas Edison = inventor | Emily Dickinson = poet
    - Claude Monet = painter | Euclid = mathematician
    - Muhammad Ali = boxer | Chopin = pianist
    - Neil Armstrong = astronaut | Rembrandt = painter
    - Marilyn Monroe = actress | Florence Nightingale = nurse
    - Frank Lloyd Wright = architect | Babe Ruth = baseball player
    - Copernicus = astronomer | Charles Dickens = novelist
    - Immanuel Kant = philosopher | Ferdinand Magellan = explorer
    - Amelia Earhart = pilot | Robert Frost = poet
    - John Maynard Keynes = economist | Jimi Hendrix = guitarist

category:
  question: What is {subject}?
  answer: In short, {subject} is {answer}
  pairs:
    - a salmon = a fish | an oak = a tree
    - a sparrow = a bird | a hammer = a tool
    - a rose = a flower | a cobra = a snake
    - an apple = a fruit | a violin = a musical instrument
    - a carrot = a vegetable | a truck = a vehicle
    - a beetle = an insect | copper = a metal
    - Jupiter = a planet | tennis = a sport
    - a trout = a fish | a tulip = a flower
    - an eagle = a bird | a banana = a fruit
    - a maple = a tree | a poodle = a dog
    - oxygen = a gas | chess = a game
    - a crocodile = a reptile | broccoli = a vegetable
    - a frog = an amphibian | a wrench = a tool
    - an elephant = a mammal | a trumpet = a musical instrument
    - cheddar = a cheese | the Nile = a river
    - malaria = a disease | the Sahara = a desert
    - an ant = an insect | a mango = a fruit
    - a shark = a fish | a pine = a tree
    - an owl = a bird | iron = a metal
    - granite = a rock | coffee = a drink
    - Buddhism = a religion | Everest = a mountain
    - a canoe = a boat | a daisy = a flower
    - a triangle = a shape | cinnamon = a spice
    - wheat = a grain | a lizard = a reptile
    - the liver = an organ | Saturn = a planet
    - insulin = a hormone | basil = a herb

element:
  question: What is the chemical symbol for {subject}?
  answer: The chemical symbol for {subject} is {answer}
  pairs:
    - gold = Au | oxygen = O
    - iron = Fe | hydrogen = H
    - silver = Ag | carbon = C
    - sodium = Na | helium = He
    - copper = Cu | nitrogen = N
    - calcium = Ca | lead = Pb
    - potassium = K | zinc = Zn
    - magnesium = Mg | chlorine = Cl
    - mercury = Hg | lithium = Li
    - aluminium = Al | sulfur = S
    - silicon = Si | uranium = U
    - nickel = Ni | phosphorus = P

currency:
  question: What is the currency of {subject}?
  answer: The currency of {subject} is the {answer}
  pairs:
    - Japan = yen | France = euro
    - the United States = dollar | India = rupee
    - the United Kingdom = pound | Mexico = peso
    - Russia = ruble | China = yuan
    - Switzerland = franc | South Korea = won
    - Germany = euro | Thailand = baht
    - Canada = dollar | Turkey = lira
    - South Africa = rand | Italy = euro
    - Australia = dollar | Sweden = krona

sport:
  question: Which sport is {subject} known for?
  answer: "{subject} is known for {answer}"
  pairs:
    - Michael Jordan = basketball | Roger Federer = tennis
    - Lionel Messi = soccer | Tiger Woods = golf
    - Michael Phelps = swimming | Mike Tyson = boxing
    - Serena Williams = tennis | Simone Biles = gymnastics
    - Wayne Gretzky = hockey | Sachin Tendulkar = cricket
    - LeBron James = basketball | Usain Bolt = sprinting
    - Cristiano Ronaldo = soccer | Jackie Robinson = baseball
    - Rafael Nadal = tennis | Kobe Bryant = basketball
    - Garry Kasparov = chess | Diego Maradona = soccer

opposite:
  question: What is the opposite of {subject}?
  answer: The opposite of {subject} is {answer}
  pairs:
    - hot = cold | up = down
    - big = small | day = night
    - fast = slow | wet = dry
    - happy = sad | left = right
    - rich = poor | open = closed
    - good = bad | north = south
    - black = white | early = late
    - strong = weak | inside = outside
    - full = empty | love = hate
    - tall = short | true = false
    - loud = quiet | east = west
    - clean = dirty | buy = sell
    - war = peace | thick = thin
    - win = lose | before = after
    - push = pull | young = old
    - high = low | friend = enemy
    - easy = difficult | first = last
    - wide = narrow | alive = dead
    - positive = negative | summer = winter
    - increase = decrease | safe = dangerous
    - cheap = expensive | top = bottom
    - success = failure | smooth = rough
    - remember = forget | deep = shallow
    - public = private | maximum = minimum
    - accept = reject | ancient = modern
    - import = export | guilty = innocent
    - vertical = horizontal | brave = cowardly
