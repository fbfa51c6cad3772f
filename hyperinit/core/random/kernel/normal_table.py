"""The standard normal's quantile table, written out because nearly every process needs it.

It is what `tables.quantile_table` works out: a line is a row's float32 bits, lowest power first.
"""

import numpy as np

_BITS = """
00000000 3f20731f bad9fe73 3d4711f7 bc5a3fd4 3c6746f9
3f2cab5c 3ec9731b 3d4efeb3 3cdcdcd4 bbe8ee40 3c44db36
3f933ea6 3e9b7f32 3d52ee6d 3cc4dbb1 bbd697dd 3c35a984
3fc45e10 3e822444 3d4509f7 3cb576cd bbc98405 3c291bc6
3fee6dff 3e6369e5 3d368e17 3ca8f590 bbbe70c8 3c1e8c1d
4009d915 3e4c0bc6 3d29daf5 3c9e7607 bbb4df77 3c158fa6
401ab949 3e3a67a2 3d1f09e8 3c958704 bbac834f 3c0dd407
402a3e8c 3e2c832d 3d15d28d 3c8dd679 bba52366 3c071a30
4038ae3e 3e21396c 3d0de7e9 3c8725e9 bb9e9416 3c0131d4
404639a8 3e17d413 3d0709ca 3c814566 bb98b346 3bf7eb58
40530537 3e0fdb36 3d0105a4 3c781fd5 bb9365ea 3bee9159
405f2cb7 3e08fc6d 3cf76859 3c6ed135 bb8e964e 3be627e2
406ac5e8 3e02fd0c 3ceded84 3c667171 bb8a32d0 3bde8a75
4075e231 3dfb6419 3ce56aa1 3c5edc4f bb862cff 3bd79baa
408047dd 3df1f631 3cddb971 3c57f49b bb8278e5 3bd14391
40856d1d 3de97ebe 3cd6bb3d 3c51a292 bb7e190f 3bcb6e79
408a65bd 3de1d6f1 3cd0571b 3c4bd2ab bb77bf09 3bc60c0a
408f35e4 3ddadffd 3cca789e 3c4674af bb71d57f 3bc10e9a
4093e120 3dd48112 3cc50ee3 3c417b0d bb6c5053 3bbc6a9f
40986a81 3dcea5f5 3cc00bcf 3c3cda55 bb67251f 3bb8164e
409cd4b3 3dc93dfb 3cbb6387 3c3888cd bb624ae7 3bb40946
40a1220c 3dc43b43 3cb70bfa 3c347e26 bb5db9e3 3bb03c51
40a5549c 3dbf9223 3cb2fc96 3c30b337 bb596b45 3baca931
40a96e37 3dbb38bc 3caf2dfa 3c2d21ce bb555919 3ba94a76
40ad7081 3db726a2 3cab99c7 3c29c488 bb517e21 3ba61b62
40b15cee 3db3549a 3ca83a75 3c2696ab bb4dd5b8 3ba317c6
40b534d2 3dafbc62 3ca50b2c 3c239414 bb4a5bc3 3ba03bf3
40b8f95c 3dac588b 3ca207af 3c20b918 bb470c95 3b9d84a6
40bcaba2 3da92457 3c9f2c40 3c1e0279 bb43e4e9 3b9aeef5
40c04ca0 3da61b98 3c9c758d 3c1b6d54 bb40e1cc 3b987849
40c3dd3c 3da33aa2 3c99e0a7 3c18f715 bb3e009a 3b961e4e
40c75e4b 3da07e32 3c976aeb 3c169d6c bb3b3ef0 3b93deed
"""

NORMAL_TABLE = np.frombuffer(bytes.fromhex(_BITS), ">f4").reshape(-1, 6).T.astype("f4", order="C")
