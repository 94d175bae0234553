# The classes of Few-shot DomainNet. `printed` is Tables 6 to 8 of the MetaNorm paper (Du et al., ICLR 2021).
# `disjoint` repairs its overlaps, as docs/data.md describes.
disjoint:
  train: [
    aircraft_carrier, airplane, alarm_clock, ambulance, angel, ant, anvil, apple, arm, asparagus, backpack, banana,
    bandage, barn, baseball, baseball_bat, basket, basketball, bat, bathtub, beach, beard, bee, belt, bicycle,
    binoculars, bird, birthday_cake, blackberry, blueberry, book, bowtie, brain, bread, bridge, broccoli, broom,
    bus, bush, butterfly, cactus, calculator, camera, camouflage, cannon, canoe, carrot, castle, cat, ceiling_fan,
    cello, circle, clarinet, cloud, computer, cookie, cooler, couch, crab, crocodile, crown, cruise_ship,
    dishwasher, donut, dragon, ear, elbow, eye, eyeglasses, face, fence, fish, flower, foot, fork, frog, frying_pan,
    golf_club, grapes, grass, guitar, hamburger, headphones, helicopter, hexagon, hot_dog, hot_tub, hourglass,
    ice_cream, jail, knee, knife, lighter, lightning, lion, lollipop, mailbox, mermaid, moon, motorbike, mushroom,
    ocean, octopus, onion, owl, panda, pear, pizza, pliers, pool, rain, rhinoceros, river, sandwich, saxophone,
    shark, skyscraper, snorkel, spider, squirrel, steak, stop_sign, submarine, suitcase, sword, tennis_racquet,
    tent, tiger, tornado, tractor, train, tree, triangle, trombone, vase, violin, watermelon, wine_glass, yoga,
    zebra
  ]
  val: [
    firetruck, hurricane, ladder, monkey, nail, penguin, pond, purse, radio, sea_turtle, skull, stairs, star,
    strawberry, t-shirt, teddy-bear, tooth, whale, windmill, wine_bottle
  ]
  test: [
    bucket, bulldozer, calendar, clock, feather, finger, flashlight, flip_flops, garden, harp, hockey_stick,
    house_plant, leaf, lobster, map, mountain, mouse, nose, paint_can, peanut, pineapple, scissors, scorpion, shoe,
    snowman, soccer_ball, squiggle, stereo, stove, string_bean, sun, swan, sweater, teapot, television, toaster,
    toe, toothpaste, umbrella, waterslide
  ]
printed:
  train: [
    aircraft_carrier, airplane, alarm_clock, ambulance, angel, ant, anvil, apple, arm, asparagus, backpack, banana,
    bandage, baseball, baseball_bat, basket, basketball, bat, bathtub, beach, beard, bee, belt, bicycle, binoculars,
    bird, birthday_cake, blackberry, blueberry, book, bowtie, brain, bread, bridge, broccoli, broom, bus, bush,
    cactus, calculator, camera, camouflage, cannon, canoe, carrot, castle, cat, ceiling_fan, cello, circle,
    clarinet, cloud, computer, cookie, cooler, couch, crab, crocodile, crown, cruise_ship, dishwasher, donut,
    dragon, ear, elbow, eye, eyeglasses, face, feather, fence, finger, fish, flower, foot, fork, frog, frying_pan,
    grapes, grass, guitar, harp, helicopter, hexagon, hot_dog, hot_tub, hourglass, jail, knee, knife, lighter,
    lightning, lion, lobster, lollipop, mailbox, mermaid, moon, motorbike, mushroom, ocean, octopus, onion, owl,
    panda, peanut, pear, pizza, pliers, pool, rain, rhinoceros, river, sandwich, saxophone, shark, snorkel, snowman,
    steak, stop_sign, submarine, sun, sword, tennis_racquet, tent, tiger, tornado, train, tree, trombone, violin,
    yoga
  ]
  val: [
    firetruck, hockey_stick, hurricane, ladder, monkey, nail, paint_can, penguin, pond, purse, radio, sea_turtle,
    skull, stairs, star, strawberry, t-shirt, teddy-bear, tooth, wine_bottle
  ]
  test: [
    bucket, bulldozer, calendar, clock, feather, finger, flashlight, flip_flops, garden, harp, hockey_stick,
    house_plant, leaf, lobster, map, mountain, mouse, nose, paint_can, peanut, pineapple, scissors, scorpion, shoe,
    snowman, soccer_ball, squiggle, stereo, stove, string_bean, sun, swan, sweater, teapot, television, toaster,
    toe, toothpaste, umbrella, waterslide
  ]
